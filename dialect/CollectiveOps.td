// Communication. A collective starts with one op and is awaited with another,
// so overlap is code motion. They have effects, which keeps their order.

include "dialect/Base.td"

class Dsx_CollectiveOp<string mnemonic, string text>
    : Dsx_Op<mnemonic, [Collective]> {
  let summary = text;
  let arguments = (ins Dsx_Tensor:$input, StrAttr:$axis);
  let results = (outs Dsx_Token:$token);
}

def AllGatherOp : Dsx_CollectiveOp<"all_gather",
    "Starts to join the pieces of a tensor that is `split 0` over `axis`">;
def AllReduceOp : Dsx_CollectiveOp<"all_reduce",
    "Starts to add up a pending sum over `axis`, for all ranks"> {
  let description = [{
    With `among`, only the ranks at those places along the axis take part.
  }];
  let arguments = (ins Dsx_Tensor:$input, StrAttr:$axis,
                       OptionalAttr<DenseI64ArrayAttr>:$among);
  let builders = [OpBuilder<(ins "mlir::Type":$token, "mlir::Value":$input,
                                 "mlir::StringAttr":$axis), [{
    build($_builder, $_state, token, input, axis, nullptr);
  }]>];
}
def ReduceScatterOp : Dsx_CollectiveOp<"reduce_scatter",
    "Starts to add up a pending sum over `axis`, a piece for each rank">;
def ReplicateOp : Dsx_CollectiveOp<"replicate",
    "Starts to give all ranks along `axis` the first one's values">;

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
