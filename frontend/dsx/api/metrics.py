"""`dsx.metrics`: the figures of a model's last step.

A step only notes the clock, the shape of its inputs and a counter. All that needs a
tensor's value or the system waits until someone asks.
"""

import dataclasses
import resource
import time
import weakref
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.optim.optimizer import Optimizer

from dsx.distributed.ranks import Ranks
from dsx.model.engine import Engine, get_engine
from dsx.native import runtime
from dsx.state import step_hooks
from dsx.state.step_hooks import Turn


@dataclasses.dataclass
class _Step:
    start: float
    sent_before: int
    # Of its start, and then of its end.
    marks: list[runtime.Mark]
    samples: int = 0
    tokens: int = 0
    seconds: float = 0.0
    sent: int = 0
    grad_norm: torch.Tensor | float | None = None


def _find_tensor(values: Iterable[Any]) -> torch.Tensor | None:
    for value in values:
        if isinstance(value, Mapping | list | tuple):
            value = _find_tensor(
                value.values() if isinstance(value, Mapping) else value
            )
        if isinstance(value, torch.Tensor) and value.dim() > 0:
            return value
    return None


def _count_batch(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[int, int]:
    """The rows of a call, and its tokens with their padding."""
    embedded = kwargs.get("inputs_embeds")
    first = _find_tensor((kwargs.get("input_ids"), embedded, args, kwargs))
    if first is None:
        return 0, 0
    shape, are_ids = first.shape, first.dtype in (torch.int64, torch.int32)
    if first is embedded:
        return shape[0], shape[:-1].numel()
    return shape[0], shape.numel() if are_ids else 0


class _Meter:
    """A step runs from the end of the one before, so that on a GPU its time is right
    wherever the host waits. After an evaluation it runs from its own first call."""

    def __init__(self, model: torch.nn.Module, ranks: Ranks) -> None:
        self._parameters = {id(parameter) for parameter in model.parameters()}
        self._ranks = ranks
        self.count = 0
        self.last: _Step | None = None
        self.current: _Step | None = None
        self._has_calls = False

    def _start(self) -> _Step:
        mesh = self._ranks.mesh
        marks = [self._ranks.negotiator.pace.clock.mark()]
        return _Step(time.perf_counter(), mesh.bytes_sent if mesh else 0, marks)

    def note_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not torch.is_grad_enabled():
            self.current = self.current if self._has_calls else None
            return
        self.current, self._has_calls = self.current or self._start(), True
        samples, tokens = _count_batch(args, kwargs)
        self.current.samples += samples
        self.current.tokens += tokens

    def note_step(self, optimizer: Optimizer) -> None:
        held = map(id, step_hooks.list_stepped(optimizer))
        if not self._has_calls or self._parameters.isdisjoint(held):
            return
        assert self.current is not None
        self.last, self.current = self.current, self._start()
        self.last.seconds = self.current.start - self.last.start
        self.last.sent = self.current.sent_before - self.last.sent_before
        self.last.marks += self.current.marks
        if (norm := getattr(optimizer, "grad_norm", None)) is not None:
            self.last.grad_norm = norm
        self.count, self._has_calls = self.count + 1, False


_meters = weakref.WeakKeyDictionary[Engine, _Meter]()


@step_hooks.at(Turn.REPORT)
def _after_step(optimizer: Optimizer) -> None:
    for meter in _meters.values():
        meter.note_step(optimizer)


def attach(engine: Engine) -> None:
    _meters[engine] = meter = _Meter(engine.model, engine.ranks)
    engine.listeners.calls.append(meter.note_call)


def note_grad_norm(model: torch.nn.Module, norm: torch.Tensor | float) -> None:
    """For a loop that clips by itself, before the optimizer's step."""
    if (step := _meters[get_engine(model, "metrics")].current) is not None:
        step.grad_norm = norm


def measure_memory(device: torch.device) -> tuple[int, int]:
    """What is in use, and the most that has been."""
    if device.type == "cuda":
        peak = torch.cuda.max_memory_allocated(device)
        return torch.cuda.memory_allocated(device), peak
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    resident = pages * resource.getpagesize()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return resident, max(peak, resident)


def metrics(model: torch.nn.Module) -> dict[str, float]:
    """This rank's figures for the last optimizer step, as plain numbers.

    It does not communicate, so one rank may call it alone. A figure that is not known
    is left out, as all but `step` and the memory are before the first step.

    Keys:
        step: how many steps the model has had in this process.
        step_time: seconds, with the loading of data.
        wait_time: the seconds of that in which it waited for other ranks.
        slow_rank, slowdown: a rank that has steadily worked at least a tenth longer
            than its peers, and by what factor. They are the same on all ranks.
        samples_per_second, tokens_per_second: of this data rank, padding included.
        memory_bytes, peak_memory_bytes: of the process on its device, now and at most.
        grad_norm: before clipping, if a `dsx.optim` optimizer has `max_grad_norm`.
        bytes_sent: by this rank.
        loss_scale: under fp16.
    """
    engine = get_engine(model, "metrics")
    meter = _meters[engine]
    found: dict[str, float] = {"step": meter.count}
    pace = engine.ranks.negotiator.pace
    if (straggler := pace.find_straggler()) is not None:
        found["slow_rank"], found["slowdown"] = straggler
    if (step := meter.last) is not None:
        found["step_time"] = step.seconds
        found["wait_time"] = pace.read_wait(*step.marks)
        found["samples_per_second"] = step.samples / step.seconds
        if step.tokens:
            found["tokens_per_second"] = step.tokens / step.seconds
        if step.grad_norm is not None:
            found["grad_norm"] = float(step.grad_norm)
        found["bytes_sent"] = step.sent
    memory = measure_memory(engine.ranks.device)
    found["memory_bytes"], found["peak_memory_bytes"] = memory
    if engine.parameters and engine.parameters.loss_scale:
        found["loss_scale"] = engine.parameters.loss_scale.value
    return found
