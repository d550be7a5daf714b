"""`dsx.optim.Adam` with the arguments and defaults of DeepSpeed's two Adams."""

from typing import Any

from dsx import optim
from dsx.errors import Error


class FusedAdam(optim.Adam):
    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
    ) -> None:
        self._set_grad_none = set_grad_none
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            bias_correction=bias_correction,
            decoupled_weight_decay=adam_w_mode,
        )

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        default = getattr(self, "_set_grad_none", True)
        super().zero_grad(default if set_to_none is None else set_to_none)


class DeepSpeedCPUAdam(FusedAdam):
    """Where its state lives is for the configuration's `offload_optimizer` to say."""

    def __init__(
        self,
        model_params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        adamw_mode: bool = True,
        fp32_optimizer_states: bool = True,
    ) -> None:
        if not fp32_optimizer_states:
            raise Error("dsx keeps Adam's state in fp32; drop `fp32_optimizer_states`")
        first = model_params, lr, bias_correction, betas, eps
        super().__init__(*first, adamw_mode, weight_decay, amsgrad)
