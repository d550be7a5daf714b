"""Layers for your own models, which dsx knows how to split."""

import math
import numbers
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from dsx.capture.experts import Linear, run_experts
from dsx.errors import Error
from dsx.state import balancing

__all__ = ["MoE"]


def _check_count(name: str, value: Any, least: int) -> None:
    is_whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not is_whole or value < least:
        raise Error(
            f"dsx.nn.MoE cannot have {name}={value!r}; "
            f"pass a whole number of at least {least}"
        )


def _is_positive(value: Any) -> bool:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    return is_number and 0 < value < math.inf


class _SharedExperts(nn.Module):
    def __init__(self, features: int, hidden: int) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(features, hidden, bias=False)
        self.up_proj = nn.Linear(features, hidden, bias=False)
        self.down_proj = nn.Linear(hidden, features, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(functional.silu(self.gate_proj(x)) * self.up_proj(x))


class MoE(nn.Module):
    """A mixture of experts. It runs with or without `dsx.compile`.

    Each expert is `down(silu(gate(x)) * up(x))`, with `hidden` units and no biases. A
    softmax router in fp32 sends each token to `top_k` of the `experts`, and their
    results are summed with its probabilities, scaled to add up to 1.

    Args:
        shared_experts: how many further experts see every token, with a weight of 1.
        capacity_factor: if given, an expert takes only the first
            `ceil(top_k * capacity_factor * tokens / experts)` tokens of a call that
            choose it. A token's other experts make up the weight; if none is left,
            it gets only what the shared experts give. By default none is dropped.
        balance: with "bias", the load is evened out with no auxiliary loss. The buffer
            `balancer.bias` is added to the probabilities for the choice alone. It moves
            after each step of an optimizer that has a parameter of this layer.
        bias_rate: how far an expert's bias then moves: down if it has had more than the
            mean of the tokens since the last step, on all ranks, and up if fewer.
    """

    def __init__(
        self,
        features: int,
        hidden: int,
        experts: int,
        top_k: int = 2,
        *,
        shared_experts: int = 0,
        capacity_factor: float | None = None,
        balance: str = "loss",
        bias_rate: float = 0.001,
    ) -> None:
        super().__init__()
        _check_count("features", features, 1)
        _check_count("hidden", hidden, 1)
        _check_count("experts", experts, 1)
        _check_count("top_k", top_k, 1)
        _check_count("shared_experts", shared_experts, 0)
        if top_k > experts:
            raise Error(
                f"dsx.nn.MoE cannot choose top_k={top_k} of experts={experts}; "
                f"use top_k <= {experts}"
            )
        if capacity_factor is not None and not _is_positive(capacity_factor):
            raise Error(
                f"dsx.nn.MoE cannot have capacity_factor={capacity_factor!r}; "
                "pass a positive, finite number, or None to drop no token"
            )
        if balance not in ("loss", "bias") or not _is_positive(bias_rate):
            raise Error(
                f"dsx.nn.MoE cannot have balance={balance!r} and bias_rate="
                f"{bias_rate!r}; pass 'loss' or 'bias', and a positive, finite number"
            )
        self.top_k = int(top_k)
        self.capacity_factor = capacity_factor and float(capacity_factor)
        self.router = nn.Parameter(torch.empty(experts, features))
        self.gate_proj = nn.Parameter(torch.empty(experts, hidden, features))
        self.up_proj = nn.Parameter(torch.empty(experts, hidden, features))
        self.down_proj = nn.Parameter(torch.empty(experts, features, hidden))
        self.shared = None
        if shared_experts:
            self.shared = _SharedExperts(features, hidden * shared_experts)
        self.balancer = None
        if balance == "bias":
            self.balancer = balancing.Balancer(experts, float(bias_rate))
            balancing.watch(self)
        self.reset_parameters()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "balancer"):  # Pickled by a release that had none.
            self.balancer = None
        if self.balancer is not None:
            balancing.watch(self)

    def reset_parameters(self) -> None:
        """Draws the router and each routed expert as `torch.nn.Linear` would."""
        for weight in self.parameters(recurse=False):
            bound = weight.shape[-1] ** -0.5
            nn.init.uniform_(weight, -bound, bound)
        if self.balancer is not None:
            self.balancer.reset_parameters()

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The output, shaped like `x` [..., features], and a load-balancing loss.

        That loss is 1 for an even load, and counts choices before any is dropped. Add
        a small multiple of it to the model's. With `balance="bias"` it is 0.
        """
        experts, features = self.router.shape
        if x.dim() == 0 or x.shape[-1] != features:
            found = f"of size {x.shape[-1]}" if x.dim() else "missing"
            raise Error(
                f"this dsx.nn.MoE has features={features}, but the last dimension of "
                f"its input is {found}; pass a tensor of shape [..., {features}]"
            )
        tokens = x.reshape(-1, features)
        wide = torch.promote_types(x.dtype, torch.float32)
        with torch.autocast(x.device.type, enabled=False):
            logits = functional.linear(tokens.to(wide), self.router.to(wide))
        if self.balancer is None:
            best, choices = logits.topk(self.top_k)
        else:
            scores = logits.detach().softmax(-1) + self.balancer.bias
            choices = scores.topk(self.top_k).indices
            best = logits.gather(1, choices)
        # [tokens, experts], with 1 where a token chose an expert.
        chosen = (choices[..., None] == torch.arange(experts, device=x.device)).sum(1)
        if self.balancer is None:
            balance = (logits.softmax(-1).mean(0) * chosen.to(wide).mean(0)).sum()
        else:
            balance = logits.new_zeros(())
            self.balancer.count(chosen)
        if self.capacity_factor is not None:
            dropped = self._is_full(chosen, self.capacity_factor).gather(1, choices)
            choices = choices.masked_fill(dropped, experts)
            # Not -inf, which would give NaN to a token that loses all its experts.
            best = best.masked_fill(dropped, torch.finfo(wide).min)
        results = run_experts(tokens, choices, experts, self._network)
        output = (results * best.softmax(-1)[..., None]).sum(1).to(results.dtype)
        output = output.view(x.shape)
        if self.shared is not None:
            output = output + self.shared(x)
        return output, balance * (experts / self.top_k)

    def _is_full(self, chosen: Tensor, factor: float) -> Tensor:
        """Whether each expert has reached its capacity when each token comes."""
        tokens, experts = chosen.shape
        # In integers, since a float's ceiling is off for a factor such as 1.1.
        exact = Fraction(min(factor, experts)).limit_denominator(10**6)
        earlier = chosen.cumsum(0) - chosen
        room = self.top_k * exact.numerator * tokens if exact else 1
        return earlier * (experts * exact.denominator) >= room

    def _network(self, rows: Tensor, linear: Linear) -> Tensor:
        gate = functional.silu(linear(rows, self.gate_proj.mT, None))
        up = linear(rows, self.up_proj.mT, None)
        return linear(gate * up, self.down_proj.mT, None)
