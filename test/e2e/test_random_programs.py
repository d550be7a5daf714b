"""Random models, meshes and options beside the oracle. run_programs.py takes more."""

import itertools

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


def test_a_case_for_each_axis():
    def find_small(axis):
        return find_case(
            lambda case: (
                case["options"].get(axis) == case["ranks"] == len(case["blocks"]) == 2
                and "memory_budget" not in case["options"]
                and len({step.get("loop") for step in case["steps"]}) == 1
            )
        )

    check([find_small(axis) for axis in ("pp", "sp", "tp", "ep")], most_refusals=0)


@pytest.mark.full
def test_many_cases():
    check([draw_case(seed) for seed in range(80)], most_refusals=6)


def test_a_wrong_weight_of_a_micro_batch_is_noticed(monkeypatch):
    step = {"loop": "forward_backward", "shapes": [[(2, 4, 3), (3, 9, 3)]]}
    case = {"seed": 0, "options": {}, "model": {}, "blocks": [], "steps": [step]}
    monkeypatch.setattr(training, "weigh", lambda *_: 1)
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
