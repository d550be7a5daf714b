// Parameters, and the buckets that hold them and their gradients.

include "dialect/Base.td"

def ParameterOp : Dsx_BareOp<"parameter", [
    Symbol, HasParent<"mlir::ModuleOp">]> {
  let summary = "Declares a parameter under its `state_dict` name";
  let description = [{
    In a pipeline, `stages` lists those that hold it. With `splits`, a rank holds
    and computes with only its piece. Parameters of different `unit`s share no
    bucket, since different programs will use them. One with a `codec` is not
    stored itself; see `dsx-dequantize-weights`.

    ```mlir
    dsx.parameter @lm_head.weight : f32[64, 16]
    dsx.parameter @"layers.0.bias" {frozen} : f32[16]
    ```
  }];
  let arguments = (ins SymbolNameAttr:$sym_name, TypeAttrOf<Dsx_Tensor>:$type,
                       UnitAttr:$frozen, OptionalAttr<I64Attr>:$unit,
                       OptionalAttr<DenseI64ArrayAttr>:$stages,
                       OptionalAttr<Dsx_Splits>:$splits,
                       OptionalAttr<StrAttr>:$codec);
  let hasVerifier = 1;
  let extraClassDeclaration = [{
    TensorType getOwnType() { return applySplits(getType(), getSplitsAttr()); }
  }];
}

def WeightOp : Dsx_Op<"weight", [Pure, UsesSymbol, NamesResults]> {
  let summary = "The value of a parameter";
  let description = [{
    In a module with a `dsx.precision`, an `f32` parameter is read in that type.
  }];
  let arguments = (ins FlatSymbolRefAttr:$target);
  let results = (outs Dsx_Tensor:$result);
  let hasVerifier = 0;
}

def DequantizeOp : Dsx_Op<"dequantize", [Pure]> {
  let summary = "The weights that `codes` stand for, times their `f32` scales";
  let description = [{
    `i8` codes are their own values, and have a scale for each row. `ui8` codes are
    NF4's, and have a scale for each run of 32 weights along the last dimension. A run
    takes 16 bytes, whose high halves have its first 16 weights.
  }];
  let arguments = (ins Dsx_Tensor:$codes, Dsx_Tensor:$scales);
  let results = (outs Dsx_Tensor:$result);
  let extraClassDeclaration = [{
    static constexpr int64_t run = 32;
    bool isNf4() { return elementOf(getCodes()).isUnsignedInteger(); }
  }];
}

def GradientOp : Dsx_Op<"gradient", [UsesSymbol]> {
  let summary = "The gradient of a parameter, summed over all its uses";
  let description = [{
    After `dsx-pin-rounding` a parameter may have two, whose sum is its gradient.
  }];
  let arguments = (ins FlatSymbolRefAttr:$target, Dsx_Tensor:$value);
  let hasVerifier = 0;
}

def BucketOp : Dsx_BareOp<"bucket", [
    Symbol, UsesSymbol, HasParent<"mlir::ModuleOp">]> {
  let summary = "Declares parameters that are stored and sent as one";
  let description = [{
    The members lie end to end, each at its offset in elements. The type is
    that of a rank's own part of the weights, and of the gradients. A `whole`
    bucket is never split. A rank keeps room for all the weights of a
    `resident` one, with its own slice in place, or apart if it is `copied`. A `fixed` bucket comes from an
    earlier compile, whose state already exists: passes keep these choices.
    `turns` say when it is gathered in the forward, gathered in the backward and
    reduced, counting within each function; -1 is never.

    In a pipeline only the ranks of its `stages` hold it, and it has three turns
    for each. The gradients of an `accumulated` bucket add up on the rank, and are
    reduced once a step.

    The gathers of a `late` bucket start only where they are needed. With
    `weights_offloaded` its weights lie off the device between uses, and with
    `gradients_offloaded` its gradients, its optimizer state and, if it has a
    whole copy, its master weights.

    A rank keeps its part of a `narrowed` bucket in 16 bits too. It is cast only
    after the weights have been changed by something other than an update that
    wrote both. If the bucket is `resident`, that part lies in the whole copy.

    `splits` has those of each member, all along the same axes. The bucket then
    holds a rank's pieces, each with room for the largest.

    ```mlir
    dsx.bucket @bucket0 {members = [@a, @b], offsets = array<i64: 0, 96>}
        : f32[64]{dp: split 0}
    ```
  }];
  let arguments = (ins SymbolNameAttr:$sym_name, TypeAttrOf<Dsx_Tensor>:$type,
                       FlatSymbolRefArrayAttr:$members,
                       DenseI64ArrayAttr:$offsets, UnitAttr:$whole,
                       UnitAttr:$resident, UnitAttr:$fixed,
                       OptionalAttr<DenseI64ArrayAttr>:$turns,
                       OptionalAttr<DenseI64ArrayAttr>:$stages,
                       UnitAttr:$accumulated,
                       OptionalAttr<TypedArrayAttrBase<Dsx_Splits,
                                                       "splits">>:$splits,
                       UnitAttr:$copied, UnitAttr:$late,
                       UnitAttr:$weights_offloaded,
                       UnitAttr:$gradients_offloaded, UnitAttr:$narrowed);
  let hasVerifier = 1;
  let extraClassDeclaration = [{
    /// The type of all the ranks' parts together.
    TensorType getWholeType();
    /// The same in the type that the weights are read in.
    TensorType getGatheredType();
    /// Whether its whole weights are kept apart from the rank's slice.
    bool hasCopy();
    /// The axis that the bucket is split over, or null.
    mlir::StringAttr getSplitAxis();
    /// Where `member` starts, if the bucket holds it.
    std::optional<int64_t> findOffset(mlir::FlatSymbolRefAttr member);
    /// The places along `pp` that hold it, in order; none outside a pipeline.
    llvm::SmallVector<int64_t> getHolders();
    /// Whether its members are pieces along `axis`.
    bool hasPieces(llvm::StringRef axis);
    /// The axis that ZeRO would split it over, or null.
    mlir::StringAttr getStateAxis();
    /// The axes along which a stage's ranks compute terms of its gradients, in
    /// the order that they are added up.
    llvm::SmallVector<mlir::StringAttr> getSumAxes();
    /// The type of one rank's term of the whole bucket's gradients.
    TensorType getTermType();
    /// Whether some member is not frozen.
    bool isTrained(mlir::SymbolTable &symbols);
    /// Whether a rank lacks some of it. Nothing tells of a write to any other.
    bool isSharded() { return getSplitAxis() || getSplitsAttr() || getStagesAttr(); }
    /// Whether it could be `narrowed`.
    bool canNarrow(mlir::SymbolTable &symbols);
    /// Whether other ranks compute terms of its gradients too.
    bool needsReduction();
  }];
}

def ReadOp : Dsx_Op<"read", [Pure, UsesSymbol, NamesResults]> {
  let summary = "The weights that this rank holds of a bucket";
  let description = [{
    Its own part, or all of a resident bucket that `dsx.refresh` brought up to
    date in the forward. Under a `dsx.precision`, that is a 16-bit copy. Its
    own part of a `narrowed` bucket may be read in 16 bits too.
  }];
  let arguments = (ins FlatSymbolRefAttr:$target);
  let results = (outs Dsx_Tensor:$result);
  let hasVerifier = 0;
}

def StaleOp : Dsx_Op<"stale", [UsesSymbol]> {
  let summary = "The rank's slice of a `copied` bucket, if its weights changed";
  let description = [{
    Otherwise the ops between this and `dsx.store` do not run.
  }];
  let arguments = (ins FlatSymbolRefAttr:$target);
  let results = (outs Dsx_Tensor:$result);
  let hasVerifier = 0;
}

def StoreOp : Dsx_Op<"store", [UsesSymbol]> {
  let summary = "Overwrites a bucket's whole copy, and gives that copy";
  let arguments = (ins FlatSymbolRefAttr:$target, Dsx_Tensor:$value);
  let results = (outs Dsx_Tensor:$result);
  let hasVerifier = 0;
}

def UnpackOp : Dsx_Op<"unpack", [Pure, View, UsesSymbol, NamesResults]> {
  let summary = "A parameter, found at `offset` in its whole bucket";
  let arguments = (ins FlatSymbolRefAttr:$target, Dsx_Tensor:$input,
                       I64Attr:$offset);
  let results = (outs Dsx_Tensor:$result);
}

def PackOp : Dsx_Op<"pack", [Pure, UsesSymbol]> {
  let summary = "Lays the gradients of `members` out as their bucket";
  let description = [{
    The rest is zeros. Gradients are computed in place, so nothing is copied.
    Over data ranks the result is a pending sum. Until `dsx-bin-gradients`, a member
    may stand twice, for the sum of both.
  }];
  let arguments = (ins FlatSymbolRefAttr:$target, Variadic<Dsx_Tensor>:$inputs,
                       FlatSymbolRefArrayAttr:$members);
  let results = (outs Dsx_Tensor:$result);
}

def DeferOp : Dsx_Op<"defer", [UsesSymbol]> {
  let summary = "The point where `no_sync` holds gradients back";
  let description = [{
    Adds the gradients that earlier backwards held back. Under `no_sync` the
    rank keeps the sum, and the ops that depend on the result do not run.
  }];
  let arguments = (ins FlatSymbolRefAttr:$target, Dsx_Tensor:$input);
  let results = (outs Dsx_Tensor:$result);
  let hasVerifier = 0;
}

def AccumulateOp : Dsx_Op<"accumulate", [UsesSymbol]> {
  let summary = "Adds `scale` times the value to a bucket's gradients";
  let description = [{
    The value must lie as the bucket does, so a pending sum cannot reach it.
  }];
  let arguments = (ins FlatSymbolRefAttr:$target, Dsx_Tensor:$value,
                       F64Attr:$scale);
  let hasVerifier = 0;
}

def CarriedOp : Dsx_Op<"carried"> {
  let summary = "What the last `dsx.carry` under `index` left, or zeros";
  let arguments = (ins Dsx_Index:$index);
  let results = (outs Dsx_Tensor:$result);
  let hasVerifier = 0;
}

def CarryOp : Dsx_Op<"carry"> {
  let summary = "Keeps a value for a later call, of any program of the model";
  let arguments = (ins Dsx_Tensor:$value, Dsx_Index:$index);
  let hasVerifier = 0;
}

def LossScaleOp : Dsx_Op<"loss_scale", [Pure]> {
  let summary = "The `f32[]` factor on gradients while they are in `f16`";
  let description = [{
    The caller passes it to each backward: a power of two.
  }];
  let results = (outs Dsx_Tensor:$result);
}
