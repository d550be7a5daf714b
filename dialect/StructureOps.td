// Functions, their inputs and outputs, and calls of shared blocks.

include "dialect/Base.td"

def FuncOp : Dsx_BareOp<"func", [
    Symbol, IsolatedFromAbove, NoTerminator, SingleBlock, NoRegionArguments,
    HasParent<"mlir::ModuleOp">]> {
  let summary = "A straight list of ops";
  let description = [{
    An entry is named `@step` (forward, then backward from the first
    `dsx.cotangent` on), `@targets` or `@update`. A `private` function is a
    block, the joint forward and backward of a module that `dsx.call` uses.
    Passes split `@step` into `@forward` and `@backward`. In a pipeline each
    stage has its own, with its number; see `dsx.pipeline`. Binned
    gradients are completed by a `@reduce`.

    ```mlir
    dsx.func @step {
      %x = dsx.input {index = 0, name = "x"} : f32[s0, 4]
      %y = dsx.neg %x : f32[s0, 4]
      dsx.output %y {index = 0, name = "logits"} : f32[s0, 4]
    }
    ```
  }];
  let arguments = (ins SymbolNameAttr:$sym_name,
                       OptionalAttr<StrAttr>:$sym_visibility);
  let regions = (region SizedRegion<1>:$region);
  let hasRegionVerifier = 1;
  let extraClassDeclaration = [{
    /// The name without a number: "forward" for `@forward2`. Empty for a block.
    llvm::StringRef getKind();
    /// The number of the stage, or for `@reduce` the rank, in a pipeline.
    std::optional<int64_t> getNumber();
    /// The name of the function of another kind with the same number.
    std::string nameSibling(llvm::StringRef kind);
    /// The place along `pp` of the ranks that run it, if not all do.
    std::optional<int64_t> getPipelineRank();
  }];
}

def InputOp : Dsx_Op<"input", [NamesResults]> {
  let summary = "A tensor that the caller passes: an argument or a buffer";
  let description = [{
    A `shared` input is no part of the batch, as a module's buffers are not. Any
    input may differ from one data rank to the next. An `offloaded` one lies off
    the device.
  }];
  let arguments = (ins Dsx_Index:$index, OptionalAttr<StrAttr>:$name,
                       UnitAttr:$shared, UnitAttr:$offloaded);
  let results = (outs Dsx_Tensor:$result);
  let hasVerifier = 0;
}

def OutputOp : Dsx_Op<"output"> {
  let summary = "Returns a tensor to the caller";
  let description = [{
    With `splits` that is the rank's piece, and so is its cotangent. For output
    3, `@output3_whole` then gathers it, and `@output3_piece` cuts one out.
  }];
  let arguments = (ins Dsx_Tensor:$value, Dsx_Index:$index,
                       OptionalAttr<StrAttr>:$name,
                       OptionalAttr<Dsx_Splits>:$splits);
  let hasVerifier = 0;
}

def AssignOp : Dsx_Op<"assign"> {
  let summary = "Overwrites input `index` once nothing reads it any more";
  let arguments = (ins Dsx_Tensor:$value, Dsx_Index:$index);
  let hasVerifier = 0;
}

def CotangentOp : Dsx_Op<"cotangent", [NamesResults]> {
  let summary = "The gradient that arrives for output `index`";
  let arguments = (ins Dsx_Index:$index);
  let results = (outs Dsx_Tensor:$result);
  let hasVerifier = 0;
}

def InputGradOp : Dsx_Op<"input_grad"> {
  let summary = "Returns the gradient of input `index`";
  let arguments = (ins Dsx_Tensor:$value, Dsx_Index:$index);
  let hasVerifier = 0;
}

def ReachedOp : Dsx_Op<"reached", [Pure]> {
  let summary = "`value`, as a gradient that exists if any of `cotangents` does";
  let description = [{
    Autograd runs a custom backward if any gradient reaches it, and that
    backward may ignore them, as an auxiliary loss does. This op marks what goes
    into one and what comes out, until the backward is specialised.
  }];
  let arguments = (ins Dsx_Tensor:$value, Variadic<Dsx_Tensor>:$cotangents);
  let results = (outs Dsx_Tensor:$result);
}

def SaveOp : Dsx_Op<"save"> {
  let summary = "Keeps a value for `@backward`, or for `@weight_grad`";
  let description = [{ If it is `offloaded`, it waits off the device. }];
  let arguments = (ins Dsx_Tensor:$value, Dsx_Index:$index, UnitAttr:$offloaded);
  let hasVerifier = 0;
}

def SavedOp : Dsx_Op<"saved", [Pure, NamesResults]> {
  let summary = "The value that `dsx.save` kept under `index`";
  let arguments = (ins Dsx_Index:$index);
  let results = (outs Dsx_Tensor:$result);
  let hasVerifier = 0;
}

def CallOp : Dsx_Op<"call", [UsesSymbol]> {
  let summary = "Runs the forward of a block";
  let description = [{
    Operand `i` is the block's input `i`, and result `i + 1` its output `i`.
    `path` names the module that this instance of the block stands for.

    ```mlir
    %call, %y = dsx.call @Layer %x, %w {path = "layers.0"}
        : (f32[s0, 4], f32[4, 4]) -> call, f32[s0, 4]
    ```
  }];
  let arguments = (ins FlatSymbolRefAttr:$target, Variadic<Dsx_Tensor>:$inputs,
                       StrAttr:$path);
  let results = (outs Dsx_Call:$call, Variadic<Dsx_Tensor>:$outputs);
  let hasVerifier = 0;
}

def CallGradOp : Dsx_Op<"call_grad"> {
  let summary = "Runs the backward of a block";
  let description = [{
    The operands are the cotangents of the outputs listed in `outputs`; no
    gradient arrives for the others. The results are the gradients of the
    inputs listed in `inputs`.

    ```mlir
    %dx, %dw = dsx.call_grad %call, %dy
        {outputs = array<i64: 0>, inputs = array<i64: 0, 1>}
        : (call, f32[s0, 4]) -> f32[s0, 4], f32[4, 4]
    ```
  }];
  let arguments = (ins Dsx_Call:$call, Variadic<Dsx_Tensor>:$cotangents,
                       DenseI64ArrayAttr:$outputs, DenseI64ArrayAttr:$inputs);
  let results = (outs Variadic<Dsx_Tensor>:$gradients);
}

def FusionOp : Dsx_BareOp<"fusion", [
    Pure, IsolatedFromAbove, SingleBlock]> {
  let summary = "Elementwise ops and reductions that become one kernel";
  let description = [{
    Every value inside broadcasts to one shape, the domain, and all reductions
    run over the same dimensions of it. Each result has the shape of the domain
    or of a reduction. The exceptions are the table of a `dsx.take`, which is an
    operand, and a `dsx.partial_sums`, which is only yielded.
  }];
  let arguments = (ins Variadic<Dsx_Tensor>:$inputs);
  let results = (outs Variadic<Dsx_Tensor>:$outputs);
  let regions = (region SizedRegion<1>:$region);
  let hasRegionVerifier = 1;
}

def YieldOp : Dsx_Op<"yield", [Pure, Terminator, HasParent<"FusionOp">]> {
  let summary = "Gives the results of a fusion";
  let arguments = (ins Variadic<Dsx_Tensor>:$values);
  let hasVerifier = 0;
}
