// The steps of optimizers.

include "dialect/Base.td"

def GradNormOp : Dsx_Op<"grad_norm", [Pure]> {
  let summary = "The `f32[]` 2-norm of all the gradients, over all their pieces";
  let arguments = (ins Variadic<Dsx_Tensor>:$gradients);
  let results = (outs Dsx_Tensor:$result);
}

def ClipScaleOp : Dsx_Op<"clip_scale", [Pure]> {
  let summary = "The `f32[]` factor that brings a norm down to a limit";
  let arguments = (ins Dsx_Tensor:$norm, Dsx_Tensor:$limit);
  let results = (outs Dsx_Tensor:$result);
}

def AdamOp : Dsx_Op<"adam", [Pure]> {
  let summary = "One step of Adam, or of AdamW if `decoupled`";
  let description = [{
    `weight`, `grad` and the `state` (first moment, second moment and, for
    AMSGrad, the largest second moment) have one type. The gradient is first
    multiplied by `scale`, an `f32[]`. `settings` is `f64[6]`: learning rate,
    beta1, beta2, epsilon, weight decay, and the number of this step from 1.
    The results are the new weight and the new state.
  }];
  let arguments = (ins Dsx_Tensor:$settings, Dsx_Tensor:$scale,
                       Dsx_Tensor:$weight, Dsx_Tensor:$grad,
                       Variadic<Dsx_Tensor>:$state, UnitAttr:$decoupled);
  let results = (outs Variadic<Dsx_Tensor>:$updated);
}

def SgdOp : Dsx_Op<"sgd", [Pure]> {
  let summary = "One step of SGD";
  let description = [{
    As `dsx.adam`, with a momentum buffer or nothing for `state`. `settings` is
    `f64[4]`: learning rate, momentum, dampening and weight decay. A first step
    passes a buffer of zeros and no dampening.
  }];
  let arguments = (ins Dsx_Tensor:$settings, Dsx_Tensor:$scale,
                       Dsx_Tensor:$weight, Dsx_Tensor:$grad,
                       Variadic<Dsx_Tensor>:$state, UnitAttr:$nesterov);
  let results = (outs Variadic<Dsx_Tensor>:$updated);
}

def LambOp : Dsx_Op<"lamb", [Pure]> {
  let summary = "One step of LAMB on one parameter, or on a rank's piece of it";
  let description = [{
    As `dsx.adam`, with the step multiplied by the trust ratio: the norm of the
    weights over that of the step. `settings` is `f64[9]`: Adam's six, the least
    and the greatest ratio, and the decay of the ratio's running mean. That mean
    is an optional third `state`, of one element.
  }];
  let arguments = (ins Dsx_Tensor:$settings, Dsx_Tensor:$scale,
                       Dsx_Tensor:$weight, Dsx_Tensor:$grad,
                       Variadic<Dsx_Tensor>:$state);
  let results = (outs Variadic<Dsx_Tensor>:$updated);
}

def MuonOp : Dsx_Op<"muon", [Pure]> {
  let summary = "One step of Muon on a rank's piece of a matrix, or of a stack of them";
  let description = [{
    As `dsx.sgd`, on flat tensors of a fixed size. `settings` is `f64[4]`: learning
    rate, momentum, weight decay, and the least norm that a matrix is divided by. Each
    matrix takes `steps` of the Newton-Schulz iteration with the three `coefficients`,
    in `bf16`, and is then multiplied by `factor` and the learning rate.

    The other attributes say where each rank's piece lies, as a `dsx.bucket` does. The
    parameter has the `shape`, and only the places `holders` along `pp` have it. A
    rank's piece under `splits` starts at `offset` in a bucket, of which the ranks along
    `axis` each have a `slice`. A `local` parameter is whole, and is the rank's own.
  }];
  let arguments = (ins Dsx_Tensor:$settings, Dsx_Tensor:$scale,
                       Dsx_Tensor:$weight, Dsx_Tensor:$grad,
                       Dsx_Tensor:$momentum, UnitAttr:$nesterov,
                       Dsx_Index:$steps, DenseF64ArrayAttr:$coefficients,
                       F64Attr:$factor, DenseI64ArrayAttr:$shape,
                       OptionalAttr<DenseI64ArrayAttr>:$holders,
                       OptionalAttr<Dsx_Splits>:$splits,
                       OptionalAttr<StrAttr>:$axis, OptionalAttr<I64Attr>:$offset,
                       OptionalAttr<I64Attr>:$slice, UnitAttr:$local);
  let results = (outs Variadic<Dsx_Tensor>:$updated);
}

def ScaledMatmulOp : Dsx_Op<"scaled_matmul", [Pure, CountsFlops]> {
  let summary = "`alpha` times a matmul plus `beta` times the addend, rounded once";
  let arguments = (ins Dsx_Tensor:$lhs, Dsx_Tensor:$rhs, Dsx_Tensor:$addend,
                       F64Attr:$alpha, F64Attr:$beta);
  let results = (outs Dsx_Tensor:$result);
}

def EncodeStateOp : Dsx_Op<"encode_state", [Pure]> {
  let summary = "Blocks `[n, w]` of an optimizer's state, in 8 bits";
  let description = [{
    Each magnitude is rounded to a power of `2^(1/8)`. Its code counts those from the
    greatest of its block down, and `exponents`, an `f32[n, 1]`, has the exponent of
    that greatest one. So a value does not depend on which others share its block,
    unless it is too small beside them for a code. Such a value becomes 0 in `i8`,
    which has signs. In `ui8` it gets the least code, since a step divides by it.

    A moment moves by far less than a code in a step, and would stick if it went to the
    nearest. So the point at which it is rounded up follows from `step`, an `f64[1]`.
  }];
  let arguments = (ins Dsx_Tensor:$values, Dsx_Tensor:$step);
  let results = (outs Dsx_Tensor:$codes, Dsx_Tensor:$exponents);
}

def DecodeStateOp : Dsx_Op<"decode_state", [Pure]> {
  let summary = "The values that `dsx.encode_state` has rounded to";
  let arguments = (ins Dsx_Tensor:$codes, Dsx_Tensor:$exponents);
  let results = (outs Dsx_Tensor:$values);
}

def FrozenStepOp : Dsx_Op<"frozen_step", [Pure]> {
  let summary = "A step from the rank's own gradient, with the second moment frozen";
  let description = [{
    As `dsx.lamb`, on a flat parameter of fixed size. The ranks along `axis`
    average something in compressed blocks of `width` elements; without an axis
    nothing is compressed. Where the second moment is zero, only weight decay
    acts. `state` starts with the two moments, and goes on as the `rule` says:

    | `rule` | Averages | Further state | Last three settings |
    |---|---|---|---|
    | `adam` | signs of the first moment | errors | |
    | `qadam` | the first moment, in `int8` | | |
    | `gradient` | signs of the gradient | errors | |
    | `local` | nothing | | |
    | `sync` | signs of the way gone since the last `sync` | errors, the weights then | the sum of the learning rates since |
    | `lamb` | signs of the first moment | errors, a live second moment, the mean trust ratio, the last factor | the factor's least, its greatest, its largest change |

    The errors are two: what the rank's own signs have left out, and the same for
    its share of the blocks of the average.
  }];
  let arguments = (ins Dsx_Tensor:$settings, Dsx_Tensor:$scale,
                       Dsx_Tensor:$weight, Dsx_Tensor:$grad,
                       Variadic<Dsx_Tensor>:$state, StrAttr:$rule,
                       Dsx_Index:$width, OptionalAttr<StrAttr>:$axis);
  let results = (outs Variadic<Dsx_Tensor>:$updated);
  let extraClassDeclaration = [{
    int64_t countRanks();
    /// The blocks that each rank averages.
    Size countOwnBlocks();
  }];
}

def AverageOp : Dsx_Op<"average", [Pure]> {
  let summary = "The mean of a tensor over the ranks along `axis`";
  let description = [{
    With `peer`, an `i64[ranks, 1]` that is 1 at another rank's place and else 0,
    it is the mean of just these two, which must name each other.
  }];
  let arguments = (ins Dsx_Tensor:$input, Optional<Dsx_Tensor>:$peer,
                       StrAttr:$axis);
  let results = (outs Dsx_Tensor:$result);
}
