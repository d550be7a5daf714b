// Ops that make tensors, rearrange them, or compute on each element.

#ifndef DSX_DIALECT_TENSOR_OPS_TD
#define DSX_DIALECT_TENSOR_OPS_TD

include "dialect/Base.td"

def ConstantOp : Dsx_Op<"constant", [Pure, Generator]> {
  let summary = "A tensor filled with one number";
  let description = [{
    `value` is an `f64`, an `i64` or a `#dsx.size`, converted to the element
    type.
  }];
  let arguments = (ins AnyAttrOf<[F64Attr, I64Attr, Dsx_SizeAttr]>:$value);
  let results = (outs Dsx_Tensor:$result);
}

def LiteralOp : Dsx_Op<"literal", [Pure]> {
  let summary = "A tensor of given elements";
  let description = [{
    `data` holds them in row-major order, as `array<f64: ...>` for a
    floating-point tensor and `array<i64: ...>` for any other.
  }];
  let arguments = (ins AnyAttrOf<[DenseF64ArrayAttr, DenseI64ArrayAttr]>:$data);
  let results = (outs Dsx_Tensor:$result);
}

def IotaOp : Dsx_Op<"iota", [Pure, Generator]> {
  let summary = "Each element's index along dimension `dim`";
  let arguments = (ins Dsx_Index:$dim);
  let results = (outs Dsx_Tensor:$result);
}

def RandomOp : Dsx_Op<"random", [Pure, Generator]> {
  let summary = "Uniform `f32` numbers in [0, 1)";
  let description = [{
    Each is a hash of the call's seed, of `stream` and of the element's index,
    so computing the op again gives the same numbers. Inlining gives each
    instance of a block streams of its own.
  }];
  let arguments = (ins Dsx_Index:$stream);
  let results = (outs Dsx_Tensor:$result);
}

class Dsx_ViewOp<string mnemonic, string text, dag attributes = (ins)>
    : Dsx_Op<mnemonic, [Pure, View]> {
  let summary = text;
  let arguments = !con((ins Dsx_Tensor:$input), attributes);
  let results = (outs Dsx_Tensor:$result);
}

def BroadcastOp : Dsx_ViewOp<"broadcast",
    "Repeats dimensions of size 1 and adds leading ones">;
def ReshapeOp : Dsx_ViewOp<"reshape",
    "The same elements, in row-major order, under another shape">;
def TransposeOp : Dsx_ViewOp<"transpose",
    "Makes dimension `permutation[i]` of the input dimension `i`",
    (ins DenseI64ArrayAttr:$permutation)>;
def SliceOp : Dsx_ViewOp<"slice",
    "The part of dimension `dim` from `start` on that the result has room for",
    (ins Dsx_Index:$dim, Dsx_SizeAttr:$start)>;

def ReinterpretOp : Dsx_ViewOp<"reinterpret",
    "The same bytes as other elements, or under another layout"> {
  let description = [{
    Only the last dimension changes its size. Layouts are taken on trust, so the
    op stands where a rank computes on its own term or piece, as a codec does.
  }];
}

def ConcatOp : Dsx_Op<"concat", [Pure]> {
  let summary = "Joins tensors along dimension `dim`";
  let arguments = (ins Variadic<Dsx_Tensor>:$inputs, Dsx_Index:$dim);
  let results = (outs Dsx_Tensor:$result);
}

def ReduceOp : Dsx_Op<"reduce", [Pure]> {
  let summary = "The `sum`, `max` or `min` over `dims`, which keep size 1";
  let description = [{
    `dims` is in rising order. The kind `binned` adds what `dsx.bin` gives.
  }];
  let arguments = (ins Dsx_Tensor:$input, StrAttr:$kind,
                       DenseI64ArrayAttr:$dims);
  let results = (outs Dsx_Tensor:$result);
}

def PartialSumsOp : Dsx_Op<"partial_sums", [Pure]> {
  let summary = "Rows `f32[p, h]` that add up to the sum of all rows of `f32[..., h]`";
  let description = [{
    The target chooses which rows each one covers. So a kernel that goes row by
    row can also sum columns. `h` is fixed, from 2 to 8,192.
  }];
  let arguments = (ins Dsx_Tensor:$input);
  let results = (outs Dsx_Tensor:$result);
  let extraClassDeclaration = [{
    /// Of all such ops in a fusion together: a GPU keeps them in shared memory.
    static constexpr int64_t mostColumns = 8192;
    int64_t getColumns() {
      return getType().getShape().back().getConstant().value_or(0);
    }
  }];
}

def TakeOp : Dsx_Op<"take", [Pure]> {
  let summary = "The rows of `[r, h]` that `i64[..., 1]` name, read within a fusion";
  let description = [{
    The result is `[..., h]`, for a fixed `h` of at least 2. Nothing checks the
    indices, so they come from a `dsx.route`.
  }];
  let arguments = (ins Dsx_Tensor:$table, Dsx_Tensor:$rows);
  let results = (outs Dsx_Tensor:$result);
}

// Operands of elementwise ops broadcast against each other as in NumPy. Element
// types never convert by themselves.
class Dsx_ElementwiseOp<string mnemonic, string text, dag operands,
                        list<Trait> traits = []>
    : Dsx_Op<mnemonic, !listconcat([Pure, ElementwiseTrait], traits)> {
  let summary = text;
  let arguments = operands;
  let results = (outs Dsx_Tensor:$result);
  let hasVerifier = 0;
}

def SameElements : Dsx_Trait<"SameElements">;
def FloatElements : Dsx_Trait<"FloatElements">;
def IntegerElements : Dsx_Trait<"IntegerElements">;
def Comparison : Dsx_Trait<"Comparison">;

class Dsx_UnaryOp<string mnemonic, string text, Trait elements = FloatElements>
    : Dsx_ElementwiseOp<mnemonic, text, (ins Dsx_Tensor:$input), [elements]>;
class Dsx_BinaryOp<string mnemonic, string text, Trait elements = SameElements>
    : Dsx_ElementwiseOp<mnemonic, text, (ins Dsx_Tensor:$lhs, Dsx_Tensor:$rhs),
                        [elements]>;

def NegOp : Dsx_UnaryOp<"neg", "Negation", SameElements>;
def AbsOp : Dsx_UnaryOp<"abs", "Absolute value", SameElements>;
def ExpOp : Dsx_UnaryOp<"exp", "Exponential">;
def LogOp : Dsx_UnaryOp<"log", "Natural logarithm">;
def SqrtOp : Dsx_UnaryOp<"sqrt", "Square root">;
def RsqrtOp : Dsx_UnaryOp<"rsqrt", "One over the square root">;
def SigmoidOp : Dsx_UnaryOp<"sigmoid", "The logistic function">;
def TanhOp : Dsx_UnaryOp<"tanh", "Hyperbolic tangent">;
def ErfOp : Dsx_UnaryOp<"erf", "The error function">;
def SinOp : Dsx_UnaryOp<"sin", "Sine">;
def CosOp : Dsx_UnaryOp<"cos", "Cosine">;
def FloorOp : Dsx_UnaryOp<"floor", "Rounds down">;
def NotOp : Dsx_UnaryOp<"not", "Bitwise complement", IntegerElements>;

def AddOp : Dsx_BinaryOp<"add", "Sum">;
def SubOp : Dsx_BinaryOp<"sub", "Difference">;
def MulOp : Dsx_BinaryOp<"mul", "Product">;
def DivOp : Dsx_BinaryOp<"div", "Quotient", FloatElements>;
def PowOp : Dsx_BinaryOp<"pow", "Power", FloatElements>;
def MaxOp : Dsx_BinaryOp<"max", "The greater operand, or NaN if either is">;
def MinOp : Dsx_BinaryOp<"min", "The lesser operand, or NaN if either is">;
def AndOp : Dsx_BinaryOp<"and", "Bitwise and", IntegerElements>;
def OrOp : Dsx_BinaryOp<"or", "Bitwise or", IntegerElements>;

def EqOp : Dsx_BinaryOp<"eq", "Equal", Comparison>;
def NeOp : Dsx_BinaryOp<"ne", "Not equal", Comparison>;
def LtOp : Dsx_BinaryOp<"lt", "Less than", Comparison>;
def LeOp : Dsx_BinaryOp<"le", "Less than or equal", Comparison>;

def CastOp : Dsx_ElementwiseOp<"cast",
    "Converts elements as PyTorch does", (ins Dsx_Tensor:$input)> {
  let description = [{
    To 8-bit floats, finite numbers that are too large become the largest, and
    no other number becomes finite.
  }];
}

def HashOp : Dsx_ElementwiseOp<"hash",
    "What `dsx.random` gives for the elements with these `i64` indices",
    (ins Dsx_Tensor:$input, Dsx_Index:$stream)> {
  let hasVerifier = 1;
}

def SelectOp : Dsx_ElementwiseOp<"select",
    "`on_true` where the `i1` condition holds, else `on_false`",
    (ins Dsx_Tensor:$condition, Dsx_Tensor:$on_true, Dsx_Tensor:$on_false)> {
  let hasVerifier = 1;
}

#endif // DSX_DIALECT_TENSOR_OPS_TD
