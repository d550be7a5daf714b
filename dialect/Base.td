// The dsx dialect, its types and attributes, and the base class of its ops.

#ifndef DSX_DIALECT_BASE_TD
#define DSX_DIALECT_BASE_TD

include "mlir/IR/AttrTypeBase.td"
include "mlir/IR/OpAsmInterface.td"
include "mlir/IR/OpBase.td"
include "mlir/IR/SymbolInterfaces.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

def Dsx_Dialect : Dialect {
  let name = "dsx";
  let cppNamespace = "::dsx";
  let summary = "One rank's share of a training step";
  let description = [{
    Tensors are values without strides. Their sizes are expressions in the
    symbols of the inputs, and their type says how they lie on the mesh.

    Most ops share one syntax: `dsx.name @target %operands {attributes} :
    (operand types) -> result types`. Where all of an op's types are one, that
    type stands alone after the colon.
  }];
  let useDefaultAttributePrinterParser = 1;
  let useDefaultTypePrinterParser = 1;
  let hasOperationAttrVerify = 1;
  let extraClassDeclaration = [{ void addAttributesAndTypes(); }];
}

class Dsx_Attr<string name, string keyword> : AttrDef<Dsx_Dialect, name> {
  let mnemonic = keyword;
}

def Dsx_SizeAttr : Dsx_Attr<"Size", "size"> {
  let summary = "An integer expression in the size symbols";
  let description = [{
    Built from integers, symbols (`s0`, `s1`, ...), `+`, `-`, `*`,
    `floordiv(a, b)`, `mod(a, b)`, `min(a, b)` and `max(a, b)`. It is kept as
    an expanded polynomial, so `s0*(s1 + 1)` equals `s0*s1 + s0`.

    Passes add three more. `sp`, `tp` and `ep` are the rank's place along that
    axis. `piece(n, ranks, place)` is how many of `n` things a rank gets, if
    each in turn takes `n / ranks`, rounded up, while there are any.
    `measured(i, typical)` is what a `dsx.measure` finds while the program runs.
  }];
  let parameters = (ins "Size":$value);
  let hasCustomAssemblyFormat = 1;
}

def Dsx_SplitAttr : Dsx_Attr<"Split", "split"> {
  let summary = "How the ranks along an axis share one dimension of a tensor";
  let description = [{
    `#dsx.split<tp = 2, dim 0, [4 of 8, 2 of 8, 2 of 8]>` shares a fused
    projection of four query heads and two each for keys and values. The
    dimension is a row of segments, each a count of granules of some length. Of
    each segment a rank gets a `piece` of whole granules, or with `reversed` the
    piece of the rank opposite. With `times n` at the end, the row of segments
    repeats, as a sequence does in a flattened batch.
  }];
  let parameters = (ins "mlir::StringAttr":$axis, "int64_t":$ranks,
                        "int64_t":$dim, ArrayRefParameter<"Segment">:$segments,
                        "Size":$repeats);
  let hasCustomAssemblyFormat = 1;
  let extraClassDeclaration = [{
    /// Equal splits that are made this way are one attribute.
    static SplitAttr make(MeshAxis axis, int64_t dim,
                          llvm::ArrayRef<Segment> segments, Size repeats = 1);
    MeshAxis getMeshAxis() const { return {getAxis(), getRanks()}; }
    SplitAttr withDim(int64_t dim) const;
    /// Whether each rank has one stretch of the dimension.
    bool isPlain() const;
    Size getOwnPlace() const { return Size::place(getAxis()); }
    /// The length of the row of segments.
    Size getPeriod() const;
    /// What the rank at `place` has of each segment.
    llvm::SmallVector<Stretch> getStretches(Size place) const;
    /// The length of those together.
    Size getOwnPeriod(Size place) const;
    /// The shape of that rank's piece of a tensor.
    Shape getPiece(llvm::ArrayRef<Size> shape, Size place) const;
    /// A shape with room for any rank's piece.
    Shape getRoom(llvm::ArrayRef<Size> shape) const;
    /// The whole tensor's shape, given that of any piece.
    Shape getWhole(llvm::ArrayRef<Size> shape) const;
  }];
}

def Dsx_Splits : TypedArrayAttrBase<Dsx_SplitAttr, "an array of splits">;

def Dsx_OperandAttr : Dsx_Attr<"Operand", "operand"> {
  let summary = "Stands for a tensor operand among the arguments of `dsx.aten`";
  let parameters = (ins "unsigned":$index);
  let assemblyFormat = "`<` $index `>`";
}

def Dsx_MeshAttr : Dsx_Attr<"Mesh", "mesh"> {
  let summary = "The ranks, arranged along named axes";
  let description = [{
    `#dsx.mesh<replica = 2, shard = 4>` is the module's `dsx.mesh` attribute.
    The last axis varies fastest with the rank. One rank has no axes. A
    pipeline's axis, `pp`, comes first, and `sp` and `tp` come last. Between them
    are the data axes, along which ranks have different batches. A name such as
    `dp.sp` stands for the ranks along several axes together. With 8 of them in
    each host, `dp%8` are those in this host, and `dp/8` one from each.
  }];
  let parameters = (ins ArrayRefParameter<"MeshAxis">:$axes);
  let hasCustomAssemblyFormat = 1;
  let extraClassDeclaration = [{
    /// The ranks along `axis`, or 0 if the mesh has no such axis.
    int64_t getAxisSize(mlir::StringAttr axis) const;
    /// The names of the two levels of `axis`, within a host and across hosts, if
    /// it has both when each host has `hostRanks` consecutive ranks.
    std::optional<std::pair<mlir::StringAttr, mlir::StringAttr>>
    findLevels(mlir::StringAttr axis, int64_t hostRanks) const;
    llvm::SmallVector<MeshAxis> getDataAxes() const;
    /// With one more axis, in its place.
    MeshAttr withAxis(llvm::StringRef name, int64_t size) const;
    /// The axes that ZeRO can split state over, as one; null if there are none.
    mlir::StringAttr getStateAxis(bool ofExperts) const;
    int64_t getNumDataRanks() const;
    /// All axes as one; null if there are none.
    mlir::StringAttr getWorldAxis() const;
  }];
}

class Dsx_Type<string name, string keyword> : TypeDef<Dsx_Dialect, name> {
  let mnemonic = keyword;
}

def Dsx_Tensor : Dsx_Type<"Tensor", "tensor"> {
  let summary = "A tensor with its layout on the mesh";
  let description = [{
    `f32[s0, s1, 64]{dp: varying}` gives the element type, one rank's shape and
    the layout along each mesh axis:

    | Layout | Meaning |
    |---|---|
    | (axis not named) | Replicated: all ranks hold the same values |
    | `varying` | Each rank holds its own values: its batch, or along `sp`, `tp` and `ep` its piece of a tensor |
    | `partial` | A pending sum: the true value is the sum over the ranks |
    | `split D` | The ranks hold consecutive pieces of dimension `D` |

    Elements are `f16`, `bf16`, `f32`, `f64`, `i1`, `ui8`, `i8`, `i16`, `i32`
    or `i64`, and for compression `f8E4M3FN` or `f8E5M2`. Only `dsx.aten` computes on `complex<f32>` and `complex<f64>`.
  }];
  let parameters = (ins "mlir::Type":$elementType,
                        ArrayRefParameter<"Size">:$shape,
                        ArrayRefParameter<"AxisLayout">:$layout);
  let hasCustomAssemblyFormat = 1;
  let extraClassDeclaration = [{
    int64_t getRank() const { return static_cast<int64_t>(getShape().size()); }
    int64_t getElementBytes() const;
    Size getNumElements() const;
    /// Those of a parameter, or of its largest piece.
    int64_t getMostElements() const;
    Size getBytes() const;
    /// The index of a measured size in its shape, if there is one.
    std::optional<int64_t> findMeasured() const;
    /// How the tensor lies along `axis`.
    AxisLayout getLayout(mlir::StringAttr axis) const;
    TensorType withShape(llvm::ArrayRef<Size> shape) const;
    TensorType withElementType(mlir::Type type) const;
    TensorType withLayout(llvm::ArrayRef<AxisLayout> layout) const;
    /// Changes the layout along one axis and keeps the others.
    TensorType withAxis(AxisLayout along) const;
  }];
}

def Dsx_Token : Dsx_Type<"Token", "token"> {
  let summary = "A collective in flight";
  let description = [{ `token<f32[64]>` yields that tensor to `dsx.wait`. }];
  let parameters = (ins "TensorType":$payload);
  let hasCustomAssemblyFormat = 1;
}

def Dsx_Call : Dsx_Type<"Call", "call"> {
  let summary = "Joins a `dsx.call` to its `dsx.call_grad`";
}

class Dsx_Trait<string name> : NativeOpTrait<name> {
  let cppNamespace = "::dsx::trait";
}
def ElementwiseTrait : Dsx_Trait<"Elementwise">;
def Generator : Dsx_Trait<"Generator">;
def View : Dsx_Trait<"View">;
def Moves : Dsx_Trait<"Moves">;
def Collective : Dsx_Trait<"Collective">;

def HasArithmetic : OpInterface<"HasArithmetic"> {
  let cppNamespace = "::dsx";
  let description = "An op whose FLOPs count. All that judges costs reads them here.";
  let methods = [InterfaceMethod<"", "::dsx::Arithmetic", "getArithmetic">];
}
def CountsFlops : DeclareOpInterfaceMethods<HasArithmetic>;

class Dsx_BareOp<string mnemonic, list<Trait> traits = []>
    : Op<Dsx_Dialect, mnemonic, traits> {
  let hasCustomAssemblyFormat = 1;
}

// An op in the common syntax.
class Dsx_Op<string mnemonic, list<Trait> traits = []>
    : Dsx_BareOp<mnemonic, traits> {
  let hasVerifier = 1;
  let extraClassDefinition = [{
    mlir::ParseResult $cppClass::parse(mlir::OpAsmParser &parser,
                                       mlir::OperationState &state) {
      return parseCommonSyntax(parser, state);
    }
    void $cppClass::print(mlir::OpAsmPrinter &printer) {
      printCommonSyntax(printer, *this);
    }
  }];
}

defvar NamesResults =
    DeclareOpInterfaceMethods<OpAsmOpInterface, ["getAsmResultNames"]>;
defvar UsesSymbol = DeclareOpInterfaceMethods<SymbolUserOpInterface>;

def Dsx_Index : ConfinedAttr<I64Attr, [IntNonNegative, IntMaxValue<1000000>]>;

#endif // DSX_DIALECT_BASE_TD
