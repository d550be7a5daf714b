// Mixtures of experts. A row is one token's visit to one expert.

include "dialect/Base.td"

def RouteOp : Dsx_Op<"route", [Pure]> {
  let summary = "Sorts rows by the expert that each goes to";
  let description = [{
    `experts` is `i64[r]`. `order`, also `i64[r]`, lists the rows of expert 0,
    then those of expert 1 and so on, and `counts`, `i64[e]`, says how many each
    has. Rows for expert `e` are dropped: they come last and are not counted.

    ```mlir
    %order, %counts = dsx.route %experts : (i64[s0]) -> i64[s0], i64[8]
    %sorted = dsx.dispatch %x, %order : (f32[s0, 4], i64[s0]) -> f32[s0, 4]
    %results = dsx.grouped_matmul %sorted, %w, %counts
        : (f32[s0, 4], f32[8, 4, 4], i64[8]) -> f32[s0, 4]
    %y = dsx.combine %results, %order : (f32[s0, 4], i64[s0]) -> f32[s0, 4]
    ```
  }];
  let arguments = (ins Dsx_Tensor:$experts);
  let results = (outs Dsx_Tensor:$order, Dsx_Tensor:$counts);
}

class Dsx_SortingOp<string mnemonic, string text> : Dsx_Op<mnemonic, [Pure]> {
  let summary = text;
  let arguments = (ins Dsx_Tensor:$rows, Dsx_Tensor:$order);
  let results = (outs Dsx_Tensor:$result);
}

def DispatchOp : Dsx_SortingOp<"dispatch",
    "Puts rows `[r, h]` in the order of their experts">;
def CombineOp : Dsx_SortingOp<"combine", "Undoes `dsx.dispatch`">;

def GroupedMatmulOp : Dsx_Op<"grouped_matmul", [Pure, CountsFlops]> {
  let summary = "Multiplies each expert's rows by its own weights";
  let description = [{
    `rows` is `[r, i]`, `weights` is `[e, i, o]` and the result is `[r, o]`.
    Dropped rows give zeros.
  }];
  let arguments = (ins Dsx_Tensor:$rows, Dsx_Tensor:$weights,
                       Dsx_Tensor:$counts);
  let results = (outs Dsx_Tensor:$result);
}

def GroupedMatmulGradOp : Dsx_Op<"grouped_matmul_grad", [Pure, CountsFlops]> {
  let summary = "The gradient of the weights of `dsx.grouped_matmul`";
  let description = [{ An expert without rows gets zeros. }];
  let arguments = (ins Dsx_Tensor:$rows, Dsx_Tensor:$grad, Dsx_Tensor:$counts);
  let results = (outs Dsx_Tensor:$result);
}

def MeasureOp : Dsx_Op<"measure", [Pure]> {
  let summary = "Indices whose number depends on values";
  let description = [{
    `counts` is `i64[rows, e]`. The result repeats each column's index as often
    as its entry says, row after row. Its length defines a `measured` size.

    For one row of zeros and ones, those are the positions that a mask selects.
    For a row from each rank, they are the experts of the rows about to arrive.

    If it is `bounded`, the size is never more than its typical value. Tensors of
    that size then get room for the most, as if it were known.
  }];
  let arguments = (ins Dsx_Tensor:$counts, UnitAttr:$bounded);
  let results = (outs Dsx_Tensor:$result);
  let extraClassDeclaration = [{
    /// That of its measured size.
    int64_t getIndex() { return getType().findMeasured().value_or(0); }
  }];
}
