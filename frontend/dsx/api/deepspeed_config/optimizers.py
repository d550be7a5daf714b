"""The optimizer that a configuration names."""

from collections.abc import Callable
from typing import Any

import torch

from dsx import optim
from dsx.api.deepspeed_config.checks import Checked
from dsx.api.deepspeed_config.keys import Block, Refused, Unneeded
from dsx.api.deepspeed_config.recipes import (
    Recipe,
    describe_arguments,
    find_type,
    take_params,
)
from dsx.api.deepspeed_config.values import BETAS, FLAG, NUMBER


class Lion(torch.optim.Optimizer):
    """Steps by the sign of a blend of the gradient and its running mean.
    Configurations may name it, and PyTorch does not have it."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0.0,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "weight_decay": weight_decay}
        super().__init__(params, defaults)

    def _update(self, parameter: torch.Tensor, group: dict[str, Any]) -> None:
        if (gradient := parameter.grad) is None:
            return
        state = self.state[parameter]
        if not state:
            state["exp_avg"] = torch.zeros_like(parameter)
        blend, decay = group["betas"]
        direction = state["exp_avg"].lerp(gradient, 1 - blend).sign_()
        parameter.mul_(1 - group["lr"] * group["weight_decay"])
        parameter.add_(direction, alpha=-group["lr"])
        state["exp_avg"].lerp_(gradient, 1 - decay)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            for group in self.param_groups:
                for parameter in group["params"]:
                    self._update(parameter, group)
        return loss


_COMPILED = ("Adam", "AdamW", "SGD", "Lamb", "OneBitAdam", "ZeroOneAdam", "OneBitLamb")
# Those whose step is elementwise, and so works on shards.
_STOCK = ("Adagrad", "Adadelta", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop")
_TYPES: dict[str, Any] = {
    **{name: getattr(optim, name) for name in _COMPILED},
    "Lion": Lion,
    **{name: getattr(torch.optim, name) for name in _STOCK},
}

_KERNEL = Unneeded("dsx chooses the optimizer's kernels and transport itself")
_COMMON: Block = {
    "max_grad_norm": Refused("write it as `gradient_clipping`, at the top level", 0),
    **dict.fromkeys(("set_grad_none", "foreach", "fused"), _KERNEL),
}
_ADAM: Block = {
    **dict.fromkeys(("lr", "eps", "weight_decay"), NUMBER),
    "betas": BETAS,
    **dict.fromkeys(("adam_w_mode", "torch_adam", "bias_correction"), FLAG),
    **dict.fromkeys(("amsgrad", "maximize"), FLAG),
    "fp32_optimizer_states": Unneeded("optimizer state is in fp32", True),
}
_PLAIN = dict.fromkeys(("eps_inside_sqrt", "amsgrad"), Refused("remove it"))
_COMPRESSING: Block = {
    **_PLAIN,
    **dict.fromkeys(("comm_backend_name", "cuda_aware"), _KERNEL),
    "bias_correction": Unneeded("this optimizer has none, as in DeepSpeed", False),
}


def _choose_adam(checked: Checked, name: str) -> Recipe:
    keywords = take_params(checked, "optimizer", optim.Adam, _ADAM | _COMMON)
    decoupled = keywords.pop("adam_w_mode", True)
    if name == "AdamW" and not decoupled:
        checked.leave_out("optimizer.params.adam_w_mode", "AdamW's decay is decoupled")
        decoupled = True
    # Only PyTorch's own AdamW decays unasked.
    stock = keywords.pop("torch_adam", False)
    keywords.setdefault("weight_decay", 0.01 if stock and decoupled else 0.0)
    return Recipe("optimizer", optim.AdamW if decoupled else optim.Adam, keywords)


def choose_optimizer(checked: Checked) -> Recipe | None:
    name = find_type(checked, "optimizer", _TYPES)
    if name is None:
        return None
    if name in ("Adam", "AdamW"):
        return _choose_adam(checked, name)
    kind = _TYPES[name]
    table = describe_arguments(torch.optim.SGD if name == "SGD" else kind) | _COMMON
    if name == "Lamb":
        table |= _PLAIN
    elif "One" in name:
        table |= _COMPRESSING
    return Recipe("optimizer", kind, take_params(checked, "optimizer", kind, table))
