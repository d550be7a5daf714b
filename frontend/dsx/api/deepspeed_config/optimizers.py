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
from dsx.errors import Error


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
    "Muon": optim.Muon,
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


_MUON: Block = {
    **dict.fromkeys(("lr", "muon_lr", "adam_lr", "momentum"), NUMBER),
    **dict.fromkeys(("eps", "weight_decay"), NUMBER),
    "betas": BETAS,
    "torch_adam": _KERNEL,
    "ns_method": Unneeded("its methods differ only in their rounding"),
    "adam_w_mode": Refused("remove it; the other parameters get AdamW", True),
    "per_head_muon": Refused("remove it; dsx orthogonalizes whole matrices"),
}


def _make_muon(parameters: Any, model: torch.nn.Module, **given: Any) -> optim.Muon:
    """As DeepSpeed does, it cuts each group in two by the parameters' names and shapes,
    and has other defaults than PyTorch."""
    is_matrix = {
        id(parameter): parameter.dim() >= 2
        and not any(word in name.lower() for word in ("embed", "lm_head"))
        for name, parameter in model.named_parameters()
    }
    halves: dict[bool, tuple[str, dict[str, Any]]] = {
        True: ("muon_lr", {"lr": 0.02, "momentum": 0.95}),
        False: ("adam_lr", {"lr": 3e-4, "betas": (0.9, 0.95), "eps": 1e-10}),
    }
    groups = []
    for group in torch.optim.Optimizer(parameters, {}).param_groups:
        trained = [
            parameter for parameter in group["params"] if parameter.requires_grad
        ]
        if not all(id(parameter) in is_matrix for parameter in trained):
            raise Error("Muon goes by the names of parameters, and some are no model's")
        for use_muon, (rate, own) in halves.items():
            chosen = given | ({"lr": given[rate]} if rate in given else {}) | group
            defaults = own | {"weight_decay": 0.0}
            settings = {key: chosen.get(key, value) for key, value in defaults.items()}
            if half := [p for p in trained if is_matrix[id(p)] == use_muon]:
                groups.append(settings | {"params": half, "use_muon": use_muon})
    return optim.Muon(groups)


def choose_optimizer(checked: Checked) -> Recipe | None:
    name = find_type(checked, "optimizer", _TYPES)
    if name is None:
        return None
    if name in ("Adam", "AdamW"):
        return _choose_adam(checked, name)
    kind = _TYPES[name]
    if name == "Muon":
        keywords = take_params(checked, "optimizer", kind, _MUON | _COMMON)
        return Recipe("optimizer", _make_muon, keywords, needs_model=True)
    table = describe_arguments(torch.optim.SGD if name == "SGD" else kind) | _COMMON
    if name == "Lamb":
        table |= _PLAIN
    elif "One" in name:
        table |= _COMPRESSING
    return Recipe("optimizer", kind, take_params(checked, "optimizer", kind, table))
