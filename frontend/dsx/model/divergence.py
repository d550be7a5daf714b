"""The last defence against ranks that train apart: before an optimizer steps a compiled
model, its data ranks compare their gradients.

A script may assign or edit `.grad`, and may reduce it by itself, so only the values
can tell. A pipeline's or ZeRO's pieces exist once, and have nothing to differ from.
"""

import functools
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim.optimizer import (
    Optimizer,
)

from dsx.errors import Error
from dsx.model.engine import Engine, list_engines
from dsx.native import memory
from dsx.state import owners, step_hooks
from dsx.state.buckets import Bucket, Member
from dsx.state.parameters import list_modules
from dsx.state.step_hooks import Turn
from dsx.units import list_names

# Of each gradient that the compiled backward has reduced, and the script may have
# added to. Any other is read whole.
_SAMPLES = 16
# Hosts of different kinds may round a clipping factor differently.
_TOLERANCE = 1e-6
_LABEL = "the gradients that an optimizer is about to step with"


def _summarize(gradient: Tensor) -> Tensor:
    """A sum that a difference is unlikely to leave as it is, and its scale."""
    values = gradient.detach()
    values = values.coalesce().values() if values.is_sparse else values
    values = (
        torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    )
    norm = torch.linalg.vector_norm(values, 1, dtype=torch.float64)
    return torch.stack([values.sum(dtype=torch.float64), norm])


def _differ(engine: Engine, summaries: Tensor) -> Tensor:
    """Where data ranks differ. The result's last dimensions are `summaries`'."""
    ranks = engine.ranks
    mesh = (ranks.pipeline_count, ranks.data_count, ranks.team_count)
    rows = ranks.gather(summaries, _LABEL).unflatten(0, mesh).transpose(0, 1)
    first = rows[0]
    return (rows - first).abs() > _TOLERANCE * first[..., 1:]


class _Comparison:
    def __init__(self) -> None:
        self._samples: dict[Bucket, tuple[list[Member], Tensor]] = {}
        self._verdicts = memory.Readback()
        # The ids of the parameters in the buckets.
        self._bucketed: set[int] = set()

    def _sample(self, bucket: Bucket, members: list[Member]) -> Tensor:
        known, positions = self._samples.get(bucket, (None, None))
        if positions is None or known != members:
            spans = (range(member.own.start, member.own.stop) for member in members)
            # Odd steps, or all might lie in one column.
            chosen = [n for span in spans for n in span[:: len(span) // _SAMPLES | 1]]
            positions = memory.upload(chosen, bucket.ranks.device).long()
            self._samples[bucket] = members, positions
        return bucket.gradients.get().index_select(0, positions)

    def _read_buckets(self, buckets: Sequence[Bucket]) -> list[Tensor]:
        parts, samples = [], []
        for bucket in buckets:
            flat, inside = None if bucket.shard.axes else bucket.gradients.reduced, []
            start, size = (0, 0) if flat is None else (flat.data_ptr(), flat.itemsize)
            for member in bucket.members:
                if type(gradient := member.parameter.grad) is not Tensor:
                    continue
                address = start + member.own.start * size
                if start and not gradient.is_sparse and gradient.data_ptr() == address:
                    inside.append(member)
                elif not owners.wants_local(id(member.parameter)):
                    parts.append(gradient)
            if inside and not bucket.gradients.are_local:
                samples.append(self._sample(bucket, inside))
        is_uniform = len({sample.dtype for sample in samples}) == 1
        return parts + ([torch.cat(samples)] if is_uniform else samples)

    def _list_parts(self, engine: Engine, stepped: set[int]) -> list[Tensor]:
        """Of all the model's gradients if any is `stepped`, since ranks may divide the
        parameters among their optimizers."""
        buckets = engine.parameters.buckets if engine.parameters else []
        if not self._bucketed:
            self._bucketed = {id(m.parameter) for b in buckets for m in b.members}
        others = {}
        if strangers := stepped - self._bucketed:
            others = {
                id(parameter): parameter
                for module in list_modules(engine.model)
                for parameter in module._parameters.values()
                if parameter is not None and (id(parameter) in strangers or not buckets)
            }
        if len(strangers) == len(stepped) and stepped.isdisjoint(others):
            return []
        gradients = (parameter.grad for parameter in others.values())
        return self._read_buckets(buckets) + [g for g in gradients if type(g) is Tensor]

    def run(self, engine: Engine, stepped: set[int]) -> None:
        """On a GPU a later step raises, so that the host need not wait."""
        if not (parts := self._list_parts(engine, stepped)):
            return
        device = parts[0].device
        total = functools.reduce(torch.add, (_summarize(p).to(device) for p in parts))
        self._verdicts.post(_differ(engine, total[None]).any())
        if any(list(self._verdicts.take_arrived())):
            on_host = all(part.is_cpu for part in parts)
            which = f" of {_name_culprits(engine)}" if on_host else ""
            raise Error(
                f"the data ranks have different gradients{which}, and would train "
                "apart: dsx has not averaged them. Give the model all its parameters, "
                "and its device and dtype, before dsx.compile, and let backward() "
                "write `.grad`. All-reduce whatever you assign or add to it yourself"
            )


def _name_culprits(engine: Engine) -> str:
    named = dict(engine.model.named_parameters())
    nothing = torch.zeros(0, device="cpu")
    summaries = [
        _summarize(p.grad if type(p.grad) is Tensor else nothing).cpu()
        for p in named.values()
    ]
    flags = _differ(engine, torch.stack(summaries)).flatten(0, 2).any(0).any(1).tolist()
    return list_names([name for name, flag in zip(named, flags, strict=True) if flag])


_comparisons: weakref.WeakKeyDictionary[Engine, _Comparison]
_comparisons = weakref.WeakKeyDictionary()


@step_hooks.at(Turn.COMPARE_GRADIENTS)
def _compare(optimizer: Optimizer) -> None:
    for engine in list_engines():
        # These leave the ranks' gradients apart on purpose.
        context = engine.context
        is_exempt = engine.scope.is_gathered or (
            context is not None and (context.averager or context.comm_hook)
        )
        if engine in _comparisons and engine.ranks.data_count > 1 and not is_exempt:
            with torch.inference_mode(False), torch.no_grad():
                _comparisons[engine].run(
                    engine, set(map(id, step_hooks.list_stepped(optimizer)))
                )


def attach(engine: Engine) -> None:
    if engine.ranks.count > 1:
        _comparisons[engine] = _Comparison()
