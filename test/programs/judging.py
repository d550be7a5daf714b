"""Runs cases, many to a launch, and says of each whether it passed."""

import re
import traceback
from typing import NamedTuple

import pytest

import dsx
from dsx.native import runtime
from launch import launch
from programs.drawing import make_twin
from programs.layers import Attention
from programs.network import MODEL_SETTINGS, fill
from programs.training import TIMEOUT, train

_LEAST_BUDGET = re.compile(r"needs at least ([\d.]+ \w+):")


class Outcome(NamedTuple):
    verdict: str  # "passed", "refused" or "failed"
    detail: str = ""


def _may_refuse(case, message):
    """Whether the docs give this refusal for such a case."""
    skipped = case["steps"][0].get("skips_block")
    blocks = [b for at, b in enumerate(case["blocks"]) if at != skipped]
    used = [block for block in blocks if block.get("use") != "never"]
    kinds = {block["kind"] for block in used}
    if re.search(r"sp=\d+ finds nothing to split", message):
        return "attention" not in kinds
    if found := re.search(r"tp=(\d+) finds nothing to split", message):
        layers = [fill(Attention.SETTINGS, b) for b in used if b["kind"] == "attention"]
        heads = [layer["groups"] * layer["repeats"] for layer in layers]
        words = fill(MODEL_SETTINGS, case["model"])["words"]
        return max(heads, default=1) == 1 and words < 4 * int(found[1])
    if re.search(r"ep=\d+ finds nothing to split", message):
        return "experts" not in kinds
    if "no rank can plan anew alone" in message:
        return "ep" in case["options"] and case["options"].get("zero") == 3
    if "holds experts in one call of the model and not in another" in message:
        return any(b["kind"] == "experts" for b in case["blocks"] if b not in blocks)
    if found := re.search(r"this model can be cut into at most (\d+)", message):
        weighty = [b for b in used if b["kind"] in ("mlp", "attention", "experts")]
        return int(found[1]) >= len(weighty)
    return False


def _train_each(cases):
    """A rank's outcomes up to its first failure, after which the ranks are apart."""
    outcomes = []
    for case in cases:
        try:
            checksum = train(case)
            is_kept = "reproducible" in case["options"]
            outcomes.append(Outcome("passed", checksum if is_kept else ""))
        except (Exception, pytest.fail.Exception) as error:
            message = str(error)
            if not isinstance(error, dsx.Error) or not (
                _LEAST_BUDGET.search(message) or _may_refuse(case, message)
            ):
                return [*outcomes, Outcome("failed", traceback.format_exc())]
            outcomes.append(Outcome("refused", message))
    return outcomes


def _combine(outcomes):
    verdicts = {outcome.verdict for outcome in outcomes}
    details = dict.fromkeys(outcome.detail for outcome in outcomes)
    # A refusal must reach all ranks.
    return Outcome(
        verdicts.pop() if len(verdicts) == 1 else "failed", "\n".join(details)
    )


def _launch(cases):
    """The outcomes of the first cases, and of at least one."""
    try:
        ranks = launch(
            cases[0]["ranks"], _train_each, cases, timeout=TIMEOUT * (1 + len(cases))
        )
    except AssertionError as error:
        # A rank died or hung, and took its outcomes with it.
        if len(cases) == 1:
            return [Outcome("failed", str(error))]
        outcomes = [_launch([case])[0] for case in cases]
        if all(outcome.verdict != "failed" for outcome in outcomes):
            outcomes[-1] = Outcome("failed", f"only among other cases: {error}")
        return outcomes
    return [_combine(each) for each in zip(*ranks, strict=False)]


def _raise_budget(case, outcome):
    """The case with the budget that its refusal asks for, if that is any more."""
    asked = [
        runtime.parse_bytes(each) for each in _LEAST_BUDGET.findall(outcome.detail)
    ]
    least = max(asked, default=1)
    if least > case["options"].get("memory_budget", least):
        return {**case, "options": {**case["options"], "memory_budget": least}}
    return None


def _compare_with_twin(case, outcome):
    (twin,) = _launch([make_twin(case)])
    if twin == outcome:
        return Outcome("passed")
    return Outcome(
        "failed", f"the bits are {outcome.detail}; on one rank, {twin.detail}"
    )


def judge(cases, per_launch=12):
    """Yields each case as it last ran, with its outcome."""
    pending = list(cases)
    while pending:
        ranks = pending[0]["ranks"]
        chosen = [case for case in pending if case["ranks"] == ranks][:per_launch]
        for case, outcome in zip(chosen, _launch(chosen), strict=False):
            pending.remove(case)
            if outcome.verdict == "passed" and "reproducible" in case["options"]:
                yield case, _compare_with_twin(case, outcome)
            elif outcome.verdict != "refused" or not _LEAST_BUDGET.search(
                outcome.detail
            ):
                yield case, outcome
            elif roomier := _raise_budget(case, outcome):
                pending.append(roomier)
            else:
                yield case, Outcome("failed", f"the budget is enough: {outcome.detail}")
