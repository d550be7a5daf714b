"""The folder of one tag of DeepSpeed's `save_checkpoint`.

A file of model states has the `state_dict` in the compute type, and the engine's state.
Under ZeRO each rank adds a file with its partitions of the master weights and of the
optimizer's state, flattened. Stage 0 keeps those in the first file.
"""

import functools
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

import torch

from dsx.checkpoint import optimizers
from dsx.checkpoint.folder import refuse_corrupt
from dsx.checkpoint.foreign import tensors
from dsx.checkpoint.foreign.archives import Archive, File, View
from dsx.checkpoint.foreign.pickles import Inert
from dsx.checkpoint.foreign.run import Run, Target, is_trained
from dsx.checkpoint.values import StoredTensor
from dsx.checkpoint.weights import Tree
from dsx.errors import Error
from dsx.state.remote.urls import Location

Shapes = Mapping[str, torch.Size]

_WHOLE_MODEL = "mp_rank_00_model_states.pt"
_RANK_MODEL = "zero_pp_rank_{}_mp_rank_00_model_states.pt"
_RANK_OPTIMIZER = "zero_pp_rank_{}_mp_rank_00_optim_states.pt"
# By a name in the folder.
_UNREADABLE = {
    r".*(expert_\d+|expp_rank_\d+)_.*\.pt": "a mixture of experts",
    r"layer_\d+-.*model_states\.pt": "a pipeline",
    r".*mp_rank_0*[1-9]\d*_.*\.pt": "tensor parallelism or a pipeline",
    "offloaded_tensors": "state on NVMe",
}
# What a file of model states has beside the engine's progress and the client's state.
_INTERNAL = """module buffer_names optimizer param_shapes frozen_param_shapes
shared_params frozen_param_fragments data_sampler random_ltd dp_world_size
mp_world_size sparse_tensor_module_names csr_tensor_module_names ds_config ds_version
checkpoint_parallel_dimensions universal_checkpoint_info"""


def is_checkpoint(path: Location) -> bool:
    return any(path.glob("*mp_rank_*_states.pt"))


def _refuse(path: Location, feature: str) -> NoReturn:
    raise Error(
        f"DeepSpeed wrote {path} with {feature}, and dsx reads only what data "
        "parallelism and ZeRO write. Have that job save the whole weights as "
        "safetensors, and pass them to dsx.compile as `weights=`"
    )


def _read_loss_scale(saved: Tree) -> dict[str, float] | None:
    scaler = saved.get("loss_scaler")
    state = scaler.state if isinstance(scaler, Inert) else saved
    if not saved.get("dynamic_loss_scale") or "scale_window" not in state:
        return None
    clean = state["cur_iter"] - state["last_overflow_iter"] - 1
    strikes = state.get("delayed_shift", 0) - state.get("cur_hysteresis", 0)
    return {
        "value": float(state["cur_scale"]),
        "clean": int(clean % state["scale_window"]),
        "strikes": int(max(strikes, 0)),
    }


def _find_decoupling(config: Any) -> bool | None:
    """Of the weight decay of DeepSpeed's own Adams, whose groups do not say."""
    block = config.get("optimizer") or {} if isinstance(config, dict) else {}
    kind = str(block.get("type")).lower()
    if kind not in ("adam", "adamw"):
        return None
    return kind == "adamw" or bool(block.get("params", {}).get("adam_w_mode", True))


def _spread_step(step: int, states: Sequence[Tree]) -> None:
    """FusedAdam has one count for a group. It keeps that in the group, or in the state
    of the last parameter, where the others stay at 0."""
    step = max([step, *(int(state.get("step", 0)) for state in states)])
    for state in states:
        state["step"] = step


class _Reader:
    def __init__(self, path: Location, target: Target) -> None:
        self._path, self._target, self.run = path, target, Run()
        for name, (pattern, feature) in itertools.product(
            sorted(each.name for each in path.iterdir()), _UNREADABLE.items()
        ):
            if re.fullmatch(pattern, name):
                _refuse(path, feature)
        self._is_stage_3 = any(path.glob(_RANK_MODEL.format("*")))
        if self._is_stage_3 and (path / _WHOLE_MODEL).exists():
            refuse_corrupt(path, "it has files of ZeRO 3 and of another stage")
        self._first = self._open(
            _RANK_MODEL.format(0) if self._is_stage_3 else _WHOLE_MODEL
        )
        self._models = [self._first]
        degrees = self._first.get("checkpoint_parallel_dimensions", {}).values()
        if max(degrees, default=self._first.get("mp_world_size", 1)) > 1:
            _refuse(path, "tensor parallelism or a pipeline")
        if self._first["module"] is None:
            _refuse(path, "a pipeline")

    def _open(self, name: str) -> Any:
        archive = Archive(File(self._path / name))
        self.run.checks.append(archive.verify)
        return archive.contents

    def _open_partitions(self) -> list[Tree]:
        """Each rank's state of the optimizer."""
        prefixes = [
            prefix
            for prefix in ("", "bf16_")
            if any(self._path.glob(prefix + _RANK_OPTIMIZER.format("*")))
        ]
        if len(prefixes) > 1:
            refuse_corrupt(self._path, "it has files of a run in bf16 and of another")
        if not prefixes and (self._path / "zero").is_dir():
            raise Error(
                f"{self._path} is a universal checkpoint; load the one that it was "
                "converted from, which dsx reads under any layout"
            )
        name = "".join(prefixes) + _RANK_OPTIMIZER
        ranks = [self._open(name.format(0))["optimizer_state_dict"]]
        counts = ranks[0]["partition_count"]
        counts = set(counts) if isinstance(counts, list) else {counts}
        if len(counts) > 1 or ranks[0].get("ds_zero_partition_groups"):
            _refuse(self._path, "a mixture of experts")
        for rank in range(1, counts.pop()):
            ranks.append(self._open(name.format(rank))["optimizer_state_dict"])
            if self._is_stage_3:
                self._models.append(self._open(_RANK_MODEL.format(rank)))
        self._agree([each["partition_count"] for each in ranks])
        self._agree([each["global_steps"] for each in self._models])
        return ranks

    def _agree(self, values: Sequence[Any]) -> Any:
        plain = [x.map().tolist() if isinstance(x, View) else x for x in values]
        if any(each != plain[0] for each in plain):
            refuse_corrupt(self._path, "its ranks' files are of different saves")
        return values[0]

    def _unflatten(
        self,
        role: str,
        parts: Sequence[View],
        shapes: Shapes,
        gaps: Sequence[int] = (),
    ) -> dict[str, StoredTensor]:
        """Below stage 3, `parts` lie end to end, and the parameters in them with `gaps`
        after each. At stage 3, each part has an equal share of each parameter."""
        found, start, ranks = {}, 0, len(parts)

        def list_parts(start: int, stop: int) -> list[View]:
            if self._is_stage_3:
                return [part.cut(start, stop) for part in parts]
            return list(tensors.cut(parts, start, stop))

        for (name, shape), gap in zip(
            shapes.items(), gaps or [0] * len(shapes), strict=True
        ):
            shape = torch.Size(shape)
            count = -(-shape.numel() // ranks) if self._is_stage_3 else shape.numel()
            source = functools.partial(list_parts, start, start + count)
            key = f"{role} of {name}"
            found[name] = tensors.from_flat(key, shape, parts[0].dtype, source)
            start += count + gap
        counts = [part.count for part in parts]
        if self._is_stage_3:
            fits = set(counts) == {start}
        else:
            # The whole is padded to a multiple of two elements a rank.
            fits = 0 <= sum(counts) - start < (2 * ranks if ranks > 1 else 2)
        if not fits or any(len(part.shape) != 1 for part in parts):
            raise Error(
                f"the {role} in {self._path} has {sum(counts)} elements, which do not "
                f"fit `{next(iter(shapes), '')}` and the rest of its group; "
                f"{optimizers.REMEDY}"
            )
        return found

    def _read_flat_state(
        self, states: Sequence[Tree], shapes: Shapes, gaps: Sequence[int] = ()
    ) -> None:
        """`states` are the ranks' of one flat parameter."""
        self._agree([set(state) for state in states])
        for key in states[0]:
            parts = [state[key] for state in states]
            if isinstance(parts[0], View) and parts[0].shape:
                found = self._unflatten(f"`{key}`", parts, shapes, gaps)
            else:
                found = dict.fromkeys(shapes, self.run.convert(self._agree(parts), key))
            for name, value in found.items():
                self.run.state.setdefault(name, {})[key] = value

    def _list_inner(self, ranks: Sequence[Tree]) -> Iterator[Tree]:
        """The `state_dict`s of the optimizers that step on the ranks' partitions."""
        for each in ranks:
            inner = each[
                "optimizer_state_dict" if self._is_stage_3 else "base_optimizer_state"
            ]
            if isinstance(inner, list):
                # An elastic checkpoint has no settings.
                step = {"step": each.get("base_optimizer_state_step")}
                groups = [step | {"params": [n]} for n in range(len(inner))]
                inner = {"state": dict(enumerate(inner)), "param_groups": groups}
            yield inner

    def _read_partitions(self) -> dict[str, StoredTensor]:
        """Returns the weights that are in them."""
        run, ranks = self.run, self._open_partitions()
        run.loss_scale = _read_loss_scale(ranks[0])
        key = (
            "fp32_flat_groups"
            if self._is_stage_3
            else "single_partition_of_fp32_groups"
        )
        flats = self._first["param_shapes"]
        gaps = ranks[0].get("param_alignment_paddings") or [()] * len(flats)
        masters: dict[str, StoredTensor] = {}
        for number, shapes in enumerate(flats):
            parts = [each[key][number] for each in ranks]
            masters |= self._unflatten("master copy", parts, shapes, gaps[number])
        if self._target.groups is not None:
            inner, run.groups = list(self._list_inner(ranks)), []
            for settings in inner[0]["param_groups"]:
                names = [name for n in settings["params"] for name in flats[n]]
                run.groups.append(run.convert(settings) | {"params": names})
                for n in settings["params"]:
                    states = [each["state"].get(n, {}) for each in inner]
                    self._read_flat_state(states, flats[n], gaps[n])
        frozen = self._first.get("frozen_param_shapes") if self._is_stage_3 else None
        for name, shape in (frozen or {}).items():
            parts = [each["frozen_param_fragments"][name] for each in self._models]
            if torch.Size(shape).numel():
                masters |= self._unflatten("frozen weight", parts, {name: shape})
        return masters

    def _read_stage_0(self, saved: Tree) -> dict[str, StoredTensor]:
        """Returns the master weights, if there are any. Nothing here has names, so the
        script's optimizer gives the order."""
        run, target = self.run, self._target
        assert target.groups is not None
        if "param_groups" in saved:
            target.name_by_position(run, run.convert(saved), only_trained=False)
            return {}
        inner = saved["optimizer_state_dict"]
        is_flat = "fp32_groups_flat" in saved
        if is_flat:
            run.groups = []
        else:
            target.name_by_position(run, run.convert(inner), only_trained=True)
        assert run.groups is not None
        masters: dict[str, StoredTensor] = {}
        for place, number in enumerate(target.pair_groups(inner["param_groups"])):
            own, settings = target.groups[number], inner["param_groups"][place]
            shapes = {name: p.shape for name, p in own.items() if is_trained(p)}
            if is_flat:
                parts = [saved["fp32_groups_flat"][place]]
                masters |= self._unflatten("master copy", parts, shapes)
                run.groups.append(run.convert(settings) | {"params": list(shapes)})
                state = inner["state"].get(settings["params"][0], {})
                self._read_flat_state([state], shapes)
            else:
                copies = run.convert(saved["fp32_groups"][place])
                masters |= zip(shapes, copies, strict=True)
        narrow = {target.rename(name): each for name, each in run.weights.items()}
        for name in filter(narrow.__contains__, masters):
            check = functools.partial(_check_order, name, masters[name], narrow[name])
            run.checks.append(check)
        return masters

    def _read_weights(self) -> None:
        run, first = self.run, self._first
        run.weights = run.convert(first["module"])
        masters: dict[str, StoredTensor] = {}
        if first.get("param_shapes") is not None:
            # People delete the optimizer's files, and keep the weights.
            needs_them = self._is_stage_3 or self._target.groups is not None
            if needs_them or any(self._path.glob("*_optim_states.pt")):
                masters = self._read_partitions()
        elif self._is_stage_3:
            _refuse(self._path, "ZeRO 3 but no optimizer")
        elif first.get("optimizer") is not None:
            run.loss_scale = _read_loss_scale(first["optimizer"])
            if self._target.groups is not None:
                masters = self._read_stage_0(first["optimizer"])
        run.weights = {self._target.rename(n): x for n, x in run.weights.items()}
        masters = {self._target.rename(name): each for name, each in masters.items()}
        if self._is_stage_3:
            # The `state_dict` has placeholders without elements for the parameters.
            run.weights = {
                name: value
                for name, value in run.weights.items()
                if not (isinstance(value, StoredTensor) and value.numel() == 0)
                or getattr(self._target.tensors.get(name), "shape", 0) == value.shape
            }
        # A second name of a tied parameter has only the copy in the compute type.
        by_key = {
            run.weights[n].key: each for n, each in masters.items() if n in run.weights
        }
        for name, value in run.weights.items():
            if isinstance(value, StoredTensor) and value.key in by_key:
                masters.setdefault(name, by_key[value.key])
        for pair in dict(first.get("shared_params") or {}).items():
            second, name = map(self._target.rename, pair)
            if name in masters:
                masters.setdefault(second, masters[name])
        run.weights |= masters

    def read(self, data_index: int, data_count: int) -> Run:
        run = self.run
        self._read_weights()
        decoupled = _find_decoupling(self._first.get("ds_config"))
        for settings in run.groups or ():
            if decoupled is not None and "bias_correction" in settings:
                settings.setdefault("decoupled_weight_decay", decoupled)
            if (step := settings.pop("step", None)) is not None:
                names = filter(run.state.get, settings["params"])
                _spread_step(step, [run.state[name] for name in names])
        if run.loss_scale is not None:
            run.loss_scale["skipped"] = int(self._first["skipped_steps"])
        own = self._models[data_index if data_count == len(self._models) else 0]
        internal = _INTERNAL.split()
        run.extra = run.convert({k: v for k, v in own.items() if k not in internal})
        return run


def _check_order(name: str, master: StoredTensor, narrow: StoredTensor) -> None:
    if not tensors.are_equal(master, narrow):
        raise Error(
            f"the checkpoint's optimizer has another parameter in the place of "
            f"`{name}`, so its order was different; {optimizers.REMEDY}"
        )


def read(path: Location, target: Target, data_index: int, data_count: int) -> Run:
    return _Reader(path, target).read(data_index, data_count)
