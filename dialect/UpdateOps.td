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
