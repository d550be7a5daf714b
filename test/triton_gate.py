"""A user's op with a Triton kernel. On a CPU it needs TRITON_INTERPRET=1."""

import torch
import triton
import triton.language as tl
from torch import Tensor

# The elements of each launch.
COUNTS = []


@triton.jit
def _multiply(lhs, rhs, out, count, block: tl.constexpr):
    places = tl.program_id(0) * block + tl.arange(0, block)
    inside = places < count
    tl.store(
        out + places,
        tl.load(lhs + places, inside) * tl.load(rhs + places, inside),
        inside,
    )


@torch.library.custom_op("users::product", mutates_args=())
def product(lhs: Tensor, rhs: Tensor) -> Tensor:
    out, count = lhs.new_empty(lhs.shape), lhs.numel()
    COUNTS.append(count)
    grid = (triton.cdiv(count, 128),)
    _multiply[grid](lhs.contiguous(), rhs.contiguous(), out, count, 128)
    return out


product.register_fake(lambda lhs, rhs: lhs.new_empty(lhs.shape))
product.register_autograd(
    lambda ctx, grad: tuple(product(grad, x) for x in ctx.saved_tensors[::-1]),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def activate(x, scale):
    return product(x, x + scale)
