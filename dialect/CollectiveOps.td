// Communication. A collective starts with one op and is awaited with another,
// so overlap is code motion. They have effects, which keeps their order.

include "dialect/Base.td"

// One of an `activation` carries a tensor of the step, not state or a buffer.
class Dsx_CollectiveOp<string mnemonic, string text, dag extra = (ins)>
    : Dsx_Op<mnemonic, [Collective]> {
  let summary = text;
  let arguments = !con((ins Dsx_Tensor:$input, StrAttr:$axis,
                            UnitAttr:$activation), extra);
  let results = (outs Dsx_Token:$token);
  let builders = [OpBuilder<(ins "TokenType":$token, "mlir::Value":$input,
                                 "mlir::StringAttr":$axis), [{
    $_state.addOperands(input);
    $_state.getOrAddProperties<Properties>().axis = axis;
    $_state.addTypes(token);
  }]>];
}

def AllGatherOp : Dsx_CollectiveOp<"all_gather",
    "Starts to join pieces over `axis`: those of `from`, or else `split 0`",
    (ins OptionalAttr<Dsx_SplitAttr>:$from)>;

def AllReduceOp : Dsx_CollectiveOp<"all_reduce",
    "Starts to add up a pending sum over `axis`, for all ranks",
    (ins OptionalAttr<DenseI64ArrayAttr>:$among)> {
  let description = [{
    With `among`, only the ranks at those places along the axis take part.
  }];
}

def ReduceScatterOp : Dsx_CollectiveOp<"reduce_scatter",
    "Starts to add up a pending sum over `axis`, a piece for each rank",
    (ins OptionalAttr<Dsx_SplitAttr>:$to)>;

def ReplicateOp : Dsx_CollectiveOp<"replicate",
    "Starts to give all ranks along `axis` the first one's values">;

def SendNextOp : Dsx_CollectiveOp<"send_next", "Starts a `dsx.rotate`"> {
  let hasVerifier = 0;
}

def AllToAllOp : Dsx_Op<"all_to_all", [Collective]> {
  let summary = "Starts to send each rank along `axis` a part of its own";
  let description = [{
    It takes the piece `from` to the piece `to`, or has the further operands of
    `dsx.migrate`.
  }];
  let arguments = (ins Dsx_Tensor:$input, Variadic<Dsx_Tensor>:$counts,
                       StrAttr:$axis, UnitAttr:$activation,
                       OptionalAttr<Dsx_SplitAttr>:$from,
                       OptionalAttr<Dsx_SplitAttr>:$to);
  let results = (outs Dsx_Token:$token);
}

def RefreshOp : Dsx_Op<"refresh", [Collective, UsesSymbol]> {
  let summary = "Starts to gather a resident bucket, if its weights changed";
  let arguments = (ins FlatSymbolRefAttr:$target, StrAttr:$axis);
  let results = (outs Dsx_Token:$token);
  let hasVerifier = 0;
}

def WaitOp : Dsx_Op<"wait"> {
  let summary = "Waits for a collective and gives its result";
  let arguments = (ins Dsx_Token:$token);
  let results = (outs Dsx_Tensor:$result);
}
