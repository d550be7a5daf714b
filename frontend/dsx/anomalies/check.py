"""Checks the loss and the gradients before any optimizer's step."""

import functools
from collections.abc import Sequence

import torch
from torch.optim.optimizer import Optimizer

from dsx.anomalies.report import Report
from dsx.execution.context import Context
from dsx.execution.journal import Journal, add_up
from dsx.model.engine import list_engines
from dsx.native.store import release_pages
from dsx.state import step_hooks
from dsx.state.buckets import Member, find_member
from dsx.state.loss_scale import downstream
from dsx.state.step_hooks import Turn


def _is_finite(scalars: list[torch.Tensor]) -> bool:
    """The host here waits for a GPU."""
    return not scalars or bool(torch.stack(scalars).isfinite().all())


def _list_spoilt(context: Context) -> list[Member]:
    """The parameters of whose gradients this rank's part is not finite."""
    members = [
        member
        for bucket in context.parameters.buckets
        if bucket.layout.trained and bucket.shard.is_held
        for member in bucket.members
        if member.gradient.claim()
    ]
    buckets = dict.fromkeys(member.bucket for member in members)
    is_clean = _is_finite([add_up(bucket.gradients.get()) for bucket in buckets])
    if context.parameters.store.is_on_disk:
        release_pages()
    # A bucket may also hold what the script has dropped.
    return [
        member
        for member in (() if is_clean else members)
        if not member.bucket.gradients.get()[member.own].isfinite().all()
    ]


def _check(
    context: Context, journal: Journal, others: Sequence[torch.Tensor]
) -> Report | None:
    """`others` are the gradients that no compiled model holds."""
    ranks, spoilt = context.ranks, _list_spoilt(context)
    losses = [each.to(ranks.device) for each in journal.losses]
    has_others = not _is_finite([add_up(each).to(ranks.device) for each in others])
    facts = [not _is_finite(losses), bool(spoilt) or has_others]
    own = torch.tensor(facts, dtype=torch.uint8, device="cpu")
    in_loss, in_gradients = ranks.gather(own, "whether the step is finite").any(0)
    scales = downstream.find_scales([context.parameters.loss_scale])
    if in_gradients and not in_loss and scales:
        in_gradients = torch.tensor(any(scale.is_at_last_skip() for scale in scales))
    if not (in_loss or in_gradients):
        journal.clear()
        return None
    if journal.forget_zeroed():
        return _check(context, journal, others)
    return Report(context, journal, bool(in_loss), spoilt, has_others)


def _check_step(optimizer: Optimizer) -> None:
    due = [
        (context, journal)
        for engine in list_engines()
        if (context := engine.context)
        and (journal := context.journal)
        and journal.is_due
    ]
    if not due:
        return
    members = {p: find_member(p) for p in step_hooks.list_stepped(optimizer)}
    stepped = {member.bucket.ranks for member in members.values() if member}
    others = [p.grad for p, m in members.items() if not m and p.grad is not None]
    with torch.no_grad():
        reports = {
            journal: report
            for context, journal in due
            if context.ranks in stepped and (report := _check(context, journal, others))
        }
        if not reports:
            return
        error = min(reports.values(), key=lambda each: each.vagueness).make_error()
        for journal in reports:
            journal.take_back()
    raise error


@functools.cache
def install() -> None:
    step_hooks.at(Turn.CHECK_FINITE)(_check_step)
