// Communication. A collective starts with one op and is awaited with another,
// so overlap is code motion. They have effects, which keeps their order.

include "dialect/Base.td"

// One of an `activation` carries a tensor of the step, not state or a buffer.
// With `among`, only the ranks at those places along the axis take part. A
// `codec` is how it will be compressed, and a `label` names it in errors.
defvar CollectiveAttributes = (ins
    StrAttr:$axis, UnitAttr:$activation, OptionalAttr<DenseI64ArrayAttr>:$among,
    OptionalAttr<StrAttr>:$codec, OptionalAttr<StrAttr>:$label);

def Dsx_CollectiveBuilder : OpBuilder<(ins
    "TokenType":$token, "mlir::Value":$input, "mlir::StringAttr":$axis), [{
  $_state.addOperands(input);
  $_state.getOrAddProperties<Properties>().axis = axis;
  $_state.addTypes(token);
}]>;

class Dsx_CollectiveOp<string mnemonic, string text, dag extra = (ins)>
    : Dsx_Op<mnemonic, [Collective]> {
  let summary = text;
  let arguments = !con((ins Dsx_Tensor:$input), CollectiveAttributes, extra);
  let results = (outs Dsx_Token:$token);
  let builders = [Dsx_CollectiveBuilder];
}

def AllGatherOp : Dsx_CollectiveOp<"all_gather",
    "Starts to join pieces over `axis`: those of `from`, or else `split 0`",
    (ins OptionalAttr<Dsx_SplitAttr>:$from)>;

def AllReduceOp : Dsx_CollectiveOp<"all_reduce",
    "Starts to add up a pending sum over `axis`, for all ranks"> {
  let description = [{
    As with the other collectives, `among` lists the places along the axis that
    take part, if not all do. A `codec` says how `dsx-expand-codecs` is to
    compress it, and a `label` names it in errors.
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
    `dsx.migrate`. With neither, the first dimension has an entry for each rank.
  }];
  let arguments = !con((ins Dsx_Tensor:$input, Variadic<Dsx_Tensor>:$counts),
                       CollectiveAttributes,
                       (ins OptionalAttr<Dsx_SplitAttr>:$from,
                            OptionalAttr<Dsx_SplitAttr>:$to));
  let results = (outs Dsx_Token:$token);
  let builders = [Dsx_CollectiveBuilder];
}

def RefreshOp : Dsx_Op<"refresh", [Collective, UsesSymbol]> {
  let summary = "Starts to gather a resident bucket, if its weights changed";
  let arguments = (ins FlatSymbolRefAttr:$target, StrAttr:$axis,
                       OptionalAttr<StrAttr>:$codec);
  let results = (outs Dsx_Token:$token);
  let hasVerifier = 0;
}

def CallBackOp : Dsx_Op<"call_back", [Collective, UsesSymbol]> {
  let summary = "Hands a bucket's gradients to the caller, who is to average them";
  let arguments = (ins FlatSymbolRefAttr:$target, Dsx_Tensor:$input);
  let results = (outs Dsx_Token:$token);
  let hasVerifier = 0;
}

def WaitOp : Dsx_Op<"wait"> {
  let summary = "Waits for a collective and gives its result";
  let arguments = (ins Dsx_Token:$token);
  let results = (outs Dsx_Tensor:$result);
}
