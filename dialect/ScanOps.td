// The layers of linear attention and of state-space models.

include "dialect/Base.td"

def ScanOp : Dsx_Op<"scan", [Pure, CountsFlops]> {
  let summary = "A gated linear recurrence over tokens, such as Mamba's";
  let description = [{
    Each head has a state `S` of `[d, e]`, which starts as `initial`. For each token
    in turn, `S = exp(decay) S`, then `S += key u^T`, and the output is `S^T query`.
    `u` is the value, or with `beta` that of the gated delta rule,
    `beta (value - S^T key)`. A decay of minus infinity starts a new segment.

    `query` and `key` are `[b, t, g, d]` and `value` is `[b, t, h, e]`, where `g`
    divides `h`. `decay` is `[b, t, h, 1]`, or `[b, t, h, d]` for one to each row of
    `S`. `beta` is `[b, t, h, 1]`. `initial` and `last` are `[b, h, d, e]`.

    The tokens of a `chunk` are computed together, by matmuls. `states` has the state
    before each chunk, `[b, chunks, h, d, e]`, for the backward.
  }];
  let arguments = (ins Dsx_Tensor:$query, Dsx_Tensor:$key, Dsx_Tensor:$value,
                       Dsx_Tensor:$decay, Dsx_Tensor:$initial,
                       Optional<Dsx_Tensor>:$beta, Dsx_Index:$chunk);
  let results = (outs Dsx_Tensor:$output, Dsx_Tensor:$last, Dsx_Tensor:$states);
}

def ScanGradOp : Dsx_Op<"scan_grad", [Pure, CountsFlops]> {
  let summary = "The gradients of `dsx.scan`, one for each of its operands";
  let arguments = (ins Dsx_Tensor:$grad, Dsx_Tensor:$last_grad,
                       Dsx_Tensor:$query, Dsx_Tensor:$key, Dsx_Tensor:$value,
                       Dsx_Tensor:$decay, Dsx_Tensor:$states,
                       Optional<Dsx_Tensor>:$beta, Dsx_Index:$chunk);
  let results = (outs Dsx_Tensor:$query_grad, Dsx_Tensor:$key_grad,
                      Dsx_Tensor:$value_grad, Dsx_Tensor:$decay_grad,
                      Dsx_Tensor:$initial_grad, Optional<Dsx_Tensor>:$beta_grad);
}

def CausalConvOp : Dsx_Op<"causal_conv", [Pure]> {
  let summary = "A short convolution of each channel over the tokens so far";
  let description = [{
    `input` is `[b, t, c]` and `weight` is `[c, w]`, whose last column is for the
    token itself. With `segments`, an `i64[b, t, 1]`, a token sees only those with
    its own number.
  }];
  let arguments = (ins Dsx_Tensor:$input, Dsx_Tensor:$weight,
                       Optional<Dsx_Tensor>:$segments);
  let results = (outs Dsx_Tensor:$result);
}

def CausalConvGradOp : Dsx_Op<"causal_conv_grad", [Pure]> {
  let summary = "The gradients of `dsx.causal_conv`";
  let arguments = (ins Dsx_Tensor:$grad, Dsx_Tensor:$input, Dsx_Tensor:$weight,
                       Optional<Dsx_Tensor>:$segments);
  let results = (outs Dsx_Tensor:$input_grad, Dsx_Tensor:$weight_grad);
}
