"""Random models, meshes and options beside the oracle. run_programs.py takes more."""

import itertools
from functools import partial

import pytest

from programs import training
from programs.drawing import count_data_ranks, draw_case
from programs.judging import judge
from programs.shrinking import shrink


def check(cases, most_refusals):
    outcomes = list(judge(cases))
    assert len(outcomes) == len(cases)
    failures = [f"{case}\n{o.detail}" for case, o in outcomes if o.verdict == "failed"]
    assert not failures, "\n".join(failures)
    refusals = [o.detail for _, o in outcomes if o.verdict == "refused"]
    assert len(refusals) <= most_refusals, refusals


def find_case(is_wanted):
    return next(filter(is_wanted, map(draw_case, itertools.count())))


def is_small(case, axis, kind):
    """Whether two ranks have a `kind` of layer to share along `axis`, and need one
    capture, which takes most of the time."""
    options, steps = case["options"], case["steps"]
    changes = {"evaluates", "skips_block", "freezes_or_thaws_block", "in_eval_mode"}
    return (
        options.get(axis) == case["ranks"] == len(case["blocks"]) == 2
        and any(b["kind"] == kind and "use" not in b for b in case["blocks"])
        and options.keys().isdisjoint(
            {"memory_budget", "reproducible", "detect_anomaly"}
        )
        and "schedule" not in case["model"]
        and len({step.get("loop") == "forward_backward" for step in steps}) == 1
        and all(map(changes.isdisjoint, steps))
    )


def test_a_case_for_each_axis():
    kinds = {"pp": "mlp", "sp": "attention", "tp": "attention", "ep": "experts"}
    cases = [find_case(partial(is_small, axis=a, kind=k)) for a, k in kinds.items()]
    check(cases, most_refusals=0)


@pytest.mark.full
def test_reproducible_cases_have_the_bits_of_one_rank():
    cases = map(draw_case, itertools.count(30))
    wanted = (c for c in cases if "reproducible" in c["options"] and c["ranks"] > 1)
    check(list(itertools.islice(wanted, 10)), most_refusals=1)


@pytest.mark.full
def test_many_cases():
    check([draw_case(seed) for seed in range(30)], most_refusals=2)


@pytest.mark.full
def test_a_first_program_under_a_budget_reduces_in_the_order_of_later_ones():
    check([draw_case(172)], most_refusals=0)


@pytest.mark.full
def test_a_rank_that_cannot_meet_the_budget_in_the_agreed_layout_tells_its_peers():
    check([draw_case(191)], most_refusals=0)


def test_a_wrong_weight_of_a_micro_batch_is_noticed(monkeypatch):
    step = {"loop": "forward_backward", "shapes": [[(2, 4, 3), (3, 9, 3)]]}
    case = {"seed": 0, "options": {}, "model": {}, "blocks": [], "steps": [step]}
    monkeypatch.setattr(training, "_weigh", lambda terms: sum(t for t, _ in terms) / 2)
    with pytest.raises(AssertionError, match="not close"):
        training.train(case)


def test_shrinking_keeps_only_what_fails():
    def fails(case):
        kinds = [block["kind"] for block in case["blocks"]]
        return "tp" in case["options"] and "mlp" in kinds

    small = shrink(find_case(lambda c: fails(c) and count_data_ranks(c) > 1), fails)
    assert small["options"] == {"tp": small["ranks"]}
    assert (small["model"], small["blocks"]) == ({}, [{"kind": "mlp"}])
    assert [step["shapes"] for step in small["steps"]] == [[[(2, 4, 3)]]]
