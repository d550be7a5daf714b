"""DeepSpeed's names that dsx lacks. A script may import them, but not use them."""

import enum
import numbers
from typing import Any, NoReturn

from dsx.errors import Error

_INFERENCE = "call dsx.compile(model, tp=n), and the model under no_grad"

# By any step of a dotted name; the last that is here counts.
REMEDIES = {
    "DeepSpeedConfig": "read the file as JSON, or ask the engine",
    "DeepSpeedTransformerLayer": "use nn.TransformerEncoderLayer, which dsx fuses",
    "compression": "train without it, and compress the saved model",
    "groups": "call dsx.data_shard(model) for the data rank and their number",
    "inference": _INFERENCE,
    "init_inference": _INFERENCE,
    "launcher": "launch with `dsx run`, which takes the launcher's flags",
    "lr_schedules": "name the schedule in the configuration's `scheduler`",
    "module_inject": _INFERENCE,
    "moe": "use dsx.nn.MoE, with `expert_parallel.autoep_size`",
    "op_builder": "leave it out, since dsx builds none of DeepSpeed's kernels",
    "ops": "name the optimizer in the configuration, or use dsx.optim or torch.optim",
    "profiling": "call dsx.explain(model) or dsx.metrics(model)",
    "safe_get_full_optimizer_state": "read optimizer.state[parameter], which is whole",
    "sequence": "set `sequence_parallel_size` in the configuration",
    "sequence_parallel": "set `sequence_parallel_size` in the configuration",
    "sparse_attention": "use torch's scaled_dot_product_attention with a mask",
    "tp_model_init": "set `tensor_parallel.autotp_size` in the configuration",
    "zero_to_fp32": "run `dsx merge` on the checkpoint",
}
_OTHERWISE = "leave it out, or launch the script without dsx"


def refuse(name: str) -> NoReturn:
    found = (REMEDIES[step] for step in reversed(name.split(".")) if step in REMEDIES)
    raise Error(f"dsx has no `deepspeed.{name}`; {next(found, _OTHERWISE)}")


class _Absent(type):
    """Its instances are classes, so that they can be bases, annotations and the second
    argument of `isinstance`. An attribute is absent in turn, as a module's would be."""

    _path: str

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return stand_for(f"{cls._path}.{name}")

    def __setattr__(cls, name: str, value: Any) -> None:
        if "_path" in vars(cls):
            cls._refuse()
        super().__setattr__(name, value)

    def __eq__(cls, other: object) -> bool:
        if isinstance(other, str | numbers.Number | enum.Enum | tuple | list):
            cls._refuse()
        return cls is other

    __hash__ = type.__hash__

    def _refuse(cls, *args: Any, **keywords: Any) -> NoReturn:
        refuse(cls._path)

    __call__ = __bool__ = __len__ = __iter__ = __contains__ = __getitem__ = _refuse
    __str__ = __format__ = __fspath__ = __index__ = __float__ = _refuse
    __enter__ = __exit__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __add__ = __radd__ = __mul__ = __rmul__ = _refuse


def stand_for(name: str) -> type:
    """`name` is the dotted one under `deepspeed`."""
    return _Absent(name.rpartition(".")[2], (), {"_path": name})
