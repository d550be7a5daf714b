// Ops that move a tensor's pieces between ranks. They are plain values while the
// step is cut up, and become collectives when it is scheduled.

include "dialect/Base.td"

def PinOp : Dsx_Op<"pin", [Pure]> {
  let summary = "Asks for a tensor to be split in a certain way";
  let description = [{
    The pass for the split's axis propagates it before any seeds of its own.
  }];
  let arguments = (ins Dsx_Tensor:$input, Dsx_SplitAttr:$split);
  let results = (outs Dsx_Tensor:$result);
}

def ReshardOp : Dsx_Op<"reshard", [Pure, Moves]> {
  let summary = "The same tensor, lying in another way along `axis`";
  let description = [{
    The operand is the piece `from`, or with `sums` a pending sum, or with
    neither the first rank's tensor is what counts. The result is the piece
    `to`, or else whole.

    ```mlir
    %y = dsx.reshard %x {axis = "tp", sums, to = #dsx.split<tp = 2, dim 0, [s0 of 1]>}
        : (f32[s0, 4]{tp: partial}) -> f32[piece(s0, 2, tp), 4]{tp: varying}
    ```
  }];
  let arguments = (ins Dsx_Tensor:$input, StrAttr:$axis,
                       OptionalAttr<Dsx_SplitAttr>:$from,
                       OptionalAttr<Dsx_SplitAttr>:$to, UnitAttr:$sums);
  let results = (outs Dsx_Tensor:$result);
}

def RotateOp : Dsx_Op<"rotate", [Pure, Moves]> {
  let summary = "The operand of the previous rank around `axis`";
  let arguments = (ins Dsx_Tensor:$input, StrAttr:$axis);
  let results = (outs Dsx_Tensor:$result);
  let hasVerifier = 0;
}

def MigrateOp : Dsx_Op<"migrate", [Pure, Moves]> {
  let summary = "Sends each rank along `axis` some of the rows";
  let description = [{
    `sent` and `received` are `i64[ranks, e]`; a row of them adds up to what goes
    to that rank or comes from it. Other rows of the operand stay behind, and
    other rows of the result are zeros. The op comes `after` a tensor that has
    the measured length.
  }];
  let arguments = (ins Dsx_Tensor:$input, Dsx_Tensor:$sent,
                       Dsx_Tensor:$received, Dsx_Tensor:$after, StrAttr:$axis);
  let results = (outs Dsx_Tensor:$result);
}
