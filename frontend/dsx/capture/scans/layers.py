"""The recurrent layers of transformers, in terms of dsx's ops.

Each function has the arguments of the one that it stands in for. It gives
NotImplemented for a call that it cannot follow.
"""

# ruff: noqa: N803

import math
import sys
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from dsx.capture.scans.ops import causal_conv, scan

# The tokens of a chunk. With a decay for each row of the state, a pair of tokens costs
# a vector, and with a head for each channel no matmul gains from longer chunks.
_CHUNK, _CHUNK_BY_ROW, _CHUNK_BY_CHANNEL = 64, 16, 4
_WIDEST_CONVOLUTION = 16


def _restart(decay: Tensor, packing: dict[str, Any]) -> Tensor:
    """Has each packed sequence but a row's first start from an empty state."""
    if (numbers := packing.get("seq_idx")) is not None:
        starts = numbers != torch.cat([numbers[:, :1], numbers[:, :-1]], 1)
    elif (bounds := packing.get("cu_seqlens")) is not None:
        places = torch.arange(decay.shape[1], device=decay.device)[None, :, None]
        starts = ((places == bounds) & (places > 0)).any(2)
    else:
        return decay
    return decay.masked_fill(starts[:, :, None, None], -math.inf)


def _start(key: Tensor, value: Tensor, initial: Tensor | None) -> Tensor:
    rows, _, heads, width = value.shape
    shape = (rows, heads, key.shape[3], width)
    return value.new_zeros(shape) if initial is None else initial.float()


def _normalize(x: Tensor) -> Tensor:
    return x * torch.rsqrt((x * x).sum(-1, keepdim=True) + 1e-6)


def delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    chunk_size: int = 64,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **packing: Any,
) -> Any:
    # Each sequence would have a state of its own.
    keeps_state = output_final_state or initial_state is not None
    if keeps_state and packing.get("cu_seqlens") is not None:
        return NotImplemented
    dtype, by_row = query.dtype, g.dim() == 4
    query, key, value, g, beta = (x.float() for x in (query, key, value, g, beta))
    if use_qk_l2norm_in_kernel:
        query, key = _normalize(query), _normalize(key)
    output, last, _ = scan(
        query * query.shape[3] ** -0.5,
        key,
        value,
        _restart(g if by_row else g.unsqueeze(3), packing),
        _start(key, value, initial_state),
        beta.unsqueeze(3),
        _CHUNK_BY_ROW if by_row else _CHUNK,
    )
    return output.to(dtype), last if output_final_state else None


def mamba2(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    **packing: Any,
) -> Any:
    if dt_bias is not None:
        dt = dt + dt_bias.to(dt.dtype)
    dt = functional.softplus(dt) if dt_softplus else dt
    dt, inputs = dt.clamp(*dt_limit).float().unsqueeze(3), hidden_states.float()
    initial = None if initial_states is None else initial_states.mT
    output, last, _ = scan(
        C.float(),
        B.float(),
        inputs * dt,
        _restart(A.float().unsqueeze(1) * dt, packing),
        _start(B, inputs, initial),
        None,
        _CHUNK,
    )
    if D is not None:
        output = output + D.unsqueeze(-1) * inputs
    return (output, last.mT) if return_final_states else output


def fused_mamba2(*args: Any, **kwargs: Any) -> None:
    """Has the layer call its convolution and its scan apart, packed or not."""


def mamba(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    use_mambapy: bool = False,
    use_associative_scan: bool = False,
    **packing: Any,
) -> Any:
    """Its tensors have the tokens last. Each channel is a head of one value."""
    inputs, dt = hidden_states.mT, dt.mT
    if delta_bias is not None:
        dt = dt + delta_bias.to(dt.dtype)
    dt = (functional.softplus(dt) if delta_softplus else dt).float().unsqueeze(3)
    query, key = (x.mT.float().unsqueeze(2) for x in (C, B))
    value = inputs.float().unsqueeze(3) * dt
    decay, initial = _restart(A.float() * dt, packing), _start(key, value, None)
    output, last, _ = scan(query, key, value, decay, initial, None, _CHUNK_BY_CHANNEL)
    output = output.squeeze(3).to(inputs.dtype)
    if D is not None:
        output = output + inputs * D
    if z is not None:
        output = output * functional.silu(z.mT)
    return (output.mT, last.squeeze(3)) if return_last_state else output.mT


def convolution(
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **packing: Any,
) -> Any:
    numbers = packing.get("seq_idx")
    is_cut = numbers is None and packing.get("cu_seqlens") is not None
    if dilation != 1 or weight.shape[1] > _WIDEST_CONVOLUTION or is_cut:
        return NotImplemented
    segments = None if numbers is None else numbers.long().unsqueeze(2)
    output = causal_conv(hidden_states.mT.to(weight.dtype), weight, segments)
    if bias is not None:
        output = output + bias
    if activation is not None:
        output = sys.modules["transformers.activations"].ACT2FN[activation](output)
    return output.to(hidden_states.dtype).mT
