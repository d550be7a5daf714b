"""What the compiled optimizers share: flat state, and a step that plans once."""

import numbers
from collections.abc import Callable
from typing import Any

import torch

from dsx.errors import Error
from dsx.native import memory
from dsx.native.devices import CPU
from dsx.native.program import Program
from dsx.native.store import release_pages
from dsx.optim.moments import place_moment
from dsx.optim.segments import Cohort, Rule, Segment, cut_segments
from dsx.optim.update import Update
from dsx.state.buckets import Bucket, Member, find_member
from dsx.state.coded import decode
from dsx.state.loss_scale import downstream
from dsx.state.sharded import ShardedTensor

Group = dict[str, Any]


class _StepCounts:
    """The host does not know them, since a GPU decides by itself to skip a step."""

    def __init__(self, ages: list[int], device: torch.device) -> None:
        # Each parameter's, in one tensor, so that one addition advances them all.
        self.each = memory.upload(ages, device).float()
        self.since_plan = torch.zeros((), dtype=torch.float64, device=device)
        self.advance(False)

    def advance(self, took: torch.Tensor | bool) -> None:
        self.each += took
        self.since_plan += took
        self._version, self._values = self.each._version, self.each.clone()

    def are_edited(self) -> bool:
        """By the script. The values on a GPU cannot be compared without waiting."""
        return self.each._version != self._version or (
            self.each.is_cpu and not self.each.equal(self._values)
        )


class CompiledOptimizer(torch.optim.Optimizer):
    """Comes before one of PyTorch's optimizers among a class's bases. That one
    supplies the arguments, their checks and the keys of the state.

    Attributes:
        max_grad_norm: the step clips gradients to this 2-norm, over all ranks, as it
            reads them; `.grad` is left as it is. `math.inf` only measures.
        grad_norm: the norm before clipping at the last step; None without a limit.
    """

    _steps_on_buckets = True
    _counts_steps: bool

    def __init__(
        self, params: Any, *args: Any, max_grad_norm: float | None = None, **kwargs: Any
    ) -> None:
        for name in ("capturable", "differentiable"):
            if kwargs.get(name):
                raise Error(f"dsx.optim has no {name}=True; use torch.optim for that")
        # These choose among PyTorch's ways to be fast, and this step is always fused.
        kwargs.pop("foreach", None)
        kwargs.pop("fused", None)
        super().__init__(params, *args, **kwargs)
        self.clip_to(max_grad_norm)
        self.grad_norm: torch.Tensor | None = None
        self._forget_plan()

    def clip_to(self, limit: float | None) -> None:
        if limit is not None and not (isinstance(limit, numbers.Real) and limit > 0):
            raise Error(
                f"max_grad_norm={limit!r} must be positive; "
                "leave it out for no clipping"
            )
        self.max_grad_norm = limit

    def _get_rule(self, group: Group) -> Rule:
        raise NotImplementedError

    def _list_settings(self, group: Group, age: int) -> list[float]:
        """The settings for parameters that have taken `age` steps."""
        raise NotImplementedError

    def _forget_plan(self) -> None:
        self._programs: dict[tuple[str, torch.device], Program] = {}
        self._flats: dict[tuple[Bucket, str], torch.Tensor] = {}
        # The parts of those that may no longer be zeros.
        self._placed: set[tuple[Member, str]] = set()
        self._members: list[tuple[torch.Tensor, Member | None]] = []
        self._roster: list[Any] = []
        self._situation: list[Any] = []
        self._update: Update | None = None
        # The state dicts that the plan refers to, kept so that their ids stay theirs.
        self._states: list[Any] = []
        with torch.inference_mode(False):
            self._counts = _StepCounts([], CPU)
        # The state tensors in which the script could put other memory, by `.data`.
        self._whole: list[torch.Tensor] = []
        self._sharded: list[ShardedTensor] = []

    def __getstate__(self) -> dict[str, Any]:
        limits = {"max_grad_norm": self.max_grad_norm, "grad_norm": self.grad_norm}
        return super().__getstate__() | limits

    def __setstate__(self, state: dict[str, Any]) -> None:
        # load_state_dict ends here too.
        super().__setstate__(state)
        programs = getattr(self, "_programs", {})
        self._forget_plan()
        self._programs = programs

    def _survey(self) -> list[Any]:
        """All that the plan depends on. Also brings gradients into their buckets."""
        groups = self.param_groups
        roster = [Bucket.made, *(list(map(id, group["params"])) for group in groups)]
        if roster != self._roster:
            parameters = [p for group in groups for p in group["params"]]
            self._members = [(p, find_member(p)) for p in parameters]
            self._roster = roster
        present = []
        for parameter, member in self._members:
            if member is None:
                present.append(parameter.grad is not None)
            else:
                member.check_storage()
                present.append(member.gradient.claim())
        rules = [self._get_rule(group) for group in groups]
        # Scripts reset an optimizer by dropping or replacing entries of its state.
        states = [
            id(value) for state in self.state.values() for value in state.values()
        ]
        states += map(torch.Tensor.data_ptr, self._whole)
        states += [id(tensor.holding) for tensor in self._sharded]
        modes = [self.max_grad_norm is None, not downstream.scales]
        return [roster, present, rules, states, modes]

    def _get_age(self, parameter: torch.Tensor, rule: Rule) -> int:
        state = self.state.get(parameter, {})
        if self._counts_steps:
            return int(state.get("step", 0))
        return int(all(state.get(key) is not None for key in rule.state))

    def _place_state(self, segment: Segment) -> list[torch.Tensor]:
        """The segment's flat state. Whatever `self.state` held moves into it."""
        rule, first = segment.cohort.rule, segment.parameters[0]
        if not rule.coded:
            return [self._place_one(segment, key) for key in rule.state]
        moments = [place_moment(first, self.state[first], key) for key in rule.state]
        return [part for moment in moments for part in moment.parts.values()]

    def note_loaded(self, parameter: torch.Tensor, group: Group, key: str) -> None:
        """After one entry of the state has been read, so that few are wide at once."""
        if (rule := self._get_rule(group)).coded and key in rule.state:
            place_moment(parameter, self.state[parameter], key)

    def _place_one(self, segment: Segment, key: str) -> torch.Tensor:
        bucket, length = segment.bucket, segment.count_state(key)
        if bucket is None or length is not None:
            (parameter,) = segment.parameters
            state = self.state[parameter]
            shape = parameter.shape if length is None else (length,)
            # A rank's share of an error means nothing among other ranks.
            if state.get(key) is None or (length and state[key].numel() != length):
                state[key] = torch.zeros(
                    shape, dtype=parameter.dtype, device=parameter.device
                )
            state[key] = decode(state[key]).contiguous()
            return state[key]
        if (bucket, key) not in self._flats:
            # A disk may be full.
            with bucket.ranks.sharing_errors():
                self._flats[bucket, key] = bucket.allocate_state()
        flat = self._flats[bucket, key]
        for parameter in segment.parameters:
            member = find_member(parameter)
            assert member is not None
            state = self.state[parameter]
            before, state[key] = state.get(key), member.show(flat, key)
            # Copying a piece onto itself costs nothing.
            if before is not None:
                state[key].copy_(before)
            elif (member, key) in self._placed:
                state[key].zero_()
            self._placed.add((member, key))
        if bucket.offloads_state:
            release_pages()
        return flat[segment.own]

    def _plan(self) -> None:
        entries = []
        for index, group in enumerate(self.param_groups):
            rule = self._get_rule(group)
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                member = find_member(parameter)
                if member is None and isinstance(parameter, ShardedTensor):
                    raise Error(
                        f"`{parameter.place.name}` is a copy of a sharded parameter; "
                        "give dsx.optim the compiled model's own, or use torch.optim"
                    )
                cohort = Cohort(index, self._get_age(parameter, rule), rule)
                entries.append((parameter, member, cohort))
        self._update = None
        if entries:
            clips = self.max_grad_norm is not None
            segments = cut_segments(entries)
            self._update = Update(segments, clips, self._place_state, self._programs)
            ages = [cohort.age for _, _, cohort in entries]
            self._counts = _StepCounts(ages, self._update.device)
        if self._counts_steps:
            for index, (parameter, _, _) in enumerate(entries):
                self.state[parameter]["step"] = self._counts.each[index].detach()
        self._states = [list(state.values()) for state in self.state.values()]
        held = [value for state in self._states for value in state]
        self._whole = [value for value in held if type(value) is torch.Tensor]
        self._sharded = [value for value in held if type(value) is ShardedTensor]
        self._counts.advance(False)
        self._situation = self._survey()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates the parameters that have a gradient. All ranks must call this."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.inference_mode(False), torch.no_grad():
            if self._survey() != self._situation or self._counts.are_edited():
                self._plan()
            if self._update is None:
                clips = self.max_grad_norm is not None
                self.grad_norm = torch.zeros(()) if clips else None
                return loss
            self._run(self._update)
        return loss

    def _run(self, update: Update) -> torch.Tensor | bool:
        """Returns whether it took the step."""
        # A rule that counts steps has settings that are linear in the count. For the
        # others, only the first step differs.
        ends = [
            [
                setting
                for cohort in update.cohorts
                for setting in self._list_settings(
                    self.param_groups[cohort.group], cohort.age + later
                )
            ]
            for later in (0, 1)
        ]
        first, second = memory.upload(ends, update.device)
        taken = self._counts.since_plan
        taken = taken if self._counts_steps else taken.clamp(max=1)
        torch.lerp(first, second, taken, out=update.settings)
        took = update.run(self.max_grad_norm)
        self.grad_norm = None if self.max_grad_norm is None else update.norm.clone()
        self._counts.advance(took)
        return took
