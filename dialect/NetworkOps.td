// The layers that passes understand as a whole, and the way out to libtorch.

include "dialect/Base.td"

def MatmulOp : Dsx_Op<"matmul", [Pure, CountsFlops]> {
  let summary = "Matmul, plus an optional addend";
  let description = [{
    `[m, k] x [k, n]`, or `[b, m, k] x [b, k, n]`. The addend broadcasts to the
    result. Two matrices of `bf16` may give `f32`, and the addend is then `f32` too.
  }];
  let arguments = (ins Dsx_Tensor:$lhs, Dsx_Tensor:$rhs,
                       Optional<Dsx_Tensor>:$addend);
  let results = (outs Dsx_Tensor:$result);
}

def EmbeddingOp : Dsx_Op<"embedding", [Pure]> {
  let summary = "The rows of a table `[v, h]` that `i64` indices name";
  let arguments = (ins Dsx_Tensor:$table, Dsx_Tensor:$indices);
  let results = (outs Dsx_Tensor:$result);
}

def EmbeddingGradOp : Dsx_Op<"embedding_grad", [Pure]> {
  let summary = "Adds each row of `grad` to the row of `base` that it indexed";
  let description = [{
    Without `base` the table starts as zeros. Row `padding` gets nothing.
  }];
  let arguments = (ins Dsx_Tensor:$grad, Dsx_Tensor:$indices,
                       Optional<Dsx_Tensor>:$base,
                       OptionalAttr<I64Attr>:$padding);
  let results = (outs Dsx_Tensor:$result);
}

defvar AttentionAttributes = (ins
    F64Attr:$scale, UnitAttr:$causal, OptionalAttr<I64Attr>:$window_left,
    OptionalAttr<I64Attr>:$window_right, OptionalAttr<F64Attr>:$softcap,
    UnitAttr:$blind_averages, OptionalAttr<Dsx_SizeAttr>:$typical_keys,
    OptionalAttr<F64Attr>:$dropout, OptionalAttr<Dsx_Index>:$stream,
    OptionalAttr<Dsx_Splits>:$spread, UnitAttr:$ring,
    OptionalAttr<TypedArrayAttrBase<Dsx_SizeAttr, "sizes">>:$origin);

defvar AttentionMethods = [{
  /// Null unless it has a dense mask.
  mlir::Value getMask() {
    return getMasking().size() == 1 ? getMasking()[0] : nullptr;
  }
  bool hasSegments() { return getMasking().size() == 2; }
  bool hasWindow() { return getWindowLeft() || getWindowRight(); }
}];

def AttentionOp : Dsx_Op<"attention", [Pure, CountsFlops]> {
  let summary = "Scaled dot-product attention";
  let description = [{
    `query` is `[b, h, q, d]`, `key` is `[b, g, k, d]` and `value` is
    `[b, g, k, e]`, where `g` divides `h`. The results are the output
    `[b, h, q, e]` and the log-sum-exp of the scores `[b, h, q]`, in at least
    `f32`. A `softcap` c turns each score x into `c tanh(x / c)`. `dropout` draws
    from `stream`, as `dsx.random` does.

    A query sees the keys from `window_left` positions before its own to
    `window_right` after it, or with `causal` to its own. A position is an index,
    unless `masking` is two operands, the segments of the queries and of the keys.
    Those are `i64[b, 1, q, c]` and `i64[b, 1, k, c]`, where `b` may be 1. Column
    0 has the positions, and a query sees only keys that agree with it in all other
    columns. Column 1 tells apart sequences that share a row. Further ones have
    documents, or for key padding 1 for each query and each real key.

    Or else `masking` is one dense mask, which allows no window or `softcap`. It has
    four dimensions and broadcasts to `[b, h, q, k]`: `i1` says which keys a query
    sees, and `f32` or the query's element type is added to the scores.

    A query that sees no key is blind, and gives zeros. Its log-sum-exp is 0 under
    a dense mask, and otherwise minus infinity. With `blind_averages` it weighs all
    keys of its sequence alike, as it does if a mask adds the lowest float.

    With `spread`, the queries and the keys are a rank's pieces under those two
    splits, and the queries still see all ranks' keys. `masking` is whole, or in a
    `ring` has the rank's queries. If the op is part of a larger one, `origin`
    tells dropout where: the first sequence, the first head, and for queries and
    then keys the first position, how many follow it, and the gap to the rest.
    For estimates, `typical_keys` is twice the keys that a query sees on average.
  }];
  let arguments = !con((ins Dsx_Tensor:$query, Dsx_Tensor:$key,
                            Dsx_Tensor:$value, Variadic<Dsx_Tensor>:$masking),
                       AttentionAttributes);
  let results = (outs Dsx_Tensor:$output, Dsx_Tensor:$lse);
  let extraClassDeclaration = AttentionMethods;
}

def AttentionGradOp : Dsx_Op<"attention_grad", [Pure, CountsFlops]> {
  let summary = "The gradients of `dsx.attention`";
  let description = [{
    The attributes are those of the forward op. A fourth result, if there is
    one, is the gradient of the mask. The output and the log-sum-exp may be those
    over more keys than the op has, such as a sink or other ranks' keys. Under a
    dense mask or none, a `ring` that is no longer `spread` says so.
  }];
  let arguments = !con((ins Dsx_Tensor:$grad, Dsx_Tensor:$output,
                            Dsx_Tensor:$lse, Dsx_Tensor:$query, Dsx_Tensor:$key,
                            Dsx_Tensor:$value, Variadic<Dsx_Tensor>:$masking),
                       AttentionAttributes);
  let results = (outs Dsx_Tensor:$query_grad, Dsx_Tensor:$key_grad,
                      Dsx_Tensor:$value_grad, Optional<Dsx_Tensor>:$mask_grad);
  let extraClassDeclaration = AttentionMethods;
}

def CrossEntropyOp : Dsx_Op<"cross_entropy", [Pure]> {
  let summary = "The loss of each row of logits";
  let description = [{
    `logits` is `[n, v]` and `targets` is `i64[n]`. The results, both `[n]`, are
    the loss, which is 0 where the target is `ignore`, and the log-sum-exp.
  }];
  let arguments = (ins Dsx_Tensor:$logits, Dsx_Tensor:$targets,
                       I64Attr:$ignore);
  let results = (outs Dsx_Tensor:$loss, Dsx_Tensor:$lse);
}

def CrossEntropyGradOp : Dsx_Op<"cross_entropy_grad", [Pure]> {
  let summary = "The gradient of the logits, given that of each row's loss";
  let description = [{
    An ignored row gets zeros, even where `grad` is not finite.
  }];
  let arguments = (ins Dsx_Tensor:$grad, Dsx_Tensor:$lse, Dsx_Tensor:$logits,
                       Dsx_Tensor:$targets, I64Attr:$ignore);
  let results = (outs Dsx_Tensor:$result);
}

def AtenOp : Dsx_Op<"aten", [CountsFlops,
    DeclareOpInterfaceMethods<MemoryEffectsOpInterface>]> {
  let summary = "Any other op, run by libtorch's dispatcher";
  let description = [{
    `op` is `namespace::name.overload`, without the dot for the default
    overload. `args` has an entry for each argument of the op's schema: `unit`
    (None), a boolean, an `i64`, an `f64`, a string, a `#dsx.size`, a
    `#dsx.operand`, an element type (a dtype) or an array of these. Layouts and
    memory formats are their enumerators' numbers, and any string stands for the
    rank's own device.

    The op works on copies of the operands listed in `writes`. Its returns,
    flattened and followed by those copies, are numbered from 0; `picks` lists
    the ones that are results, by default the first ones.

    An op with `effects` (it draws from PyTorch's generator, or checks
    something) is never merged, dropped or recomputed. An `elementwise` one
    can be split along any dimension. Any other can be split along its `factors`,
    which are as an einsum's letters. Each has an entry for each operand and
    result: a dimension, -1 if that tensor stays whole, or -2 for a result that
    becomes a pending sum.

    ```mlir
    %y = dsx.aten %x {op = "aten::cumsum", args = [#dsx.operand<0>, 1, unit]}
        : i64[s0, s1]
    ```
  }];
  let arguments = (ins Variadic<Dsx_Tensor>:$inputs, StrAttr:$op,
                       ArrayAttr:$args, OptionalAttr<DenseI64ArrayAttr>:$writes,
                       OptionalAttr<DenseI64ArrayAttr>:$picks,
                       OptionalAttr<TypedArrayAttrBase<DenseI64ArrayAttr,
                                                       "factors">>:$factors,
                       UnitAttr:$effects, UnitAttr:$elementwise);
  let results = (outs Variadic<Dsx_Tensor>:$outputs);
}
