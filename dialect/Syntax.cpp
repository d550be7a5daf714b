// The text of types, splits, meshes and ops.

#include "dialect/Limits.h"
#include "dialect/Ops.h"

#include "mlir/IR/Builders.h"
#include "mlir/IR/DialectImplementation.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringSwitch.h"
#include "llvm/Support/MathExtras.h"

#include <charconv>

using namespace mlir;

namespace dsx {
namespace {

bool isElementType(Type type) {
  if (auto complex = dyn_cast<ComplexType>(type))
    return isa<Float32Type, Float64Type>(complex.getElementType());
  if (isa<Float8E4M3FNType, Float8E5M2Type, Float16Type, BFloat16Type,
          Float32Type, Float64Type>(type))
    return true;
  return type.isUnsignedInteger(8) ||
         (type.isSignlessInteger() &&
          llvm::is_contained({1U, 8U, 16U, 32U, 64U},
                             type.getIntOrFloatBitWidth()));
}

/// MLIR would take an empty name, and then print what it cannot read.
ParseResult parseName(OpAsmParser &parser, StringAttr &name,
                      OperationState &state) {
  SMLoc where = parser.getCurrentLocation();
  if (parser.parseSymbolName(name, "sym_name", state.attributes))
    return failure();
  if (name.empty())
    return parser.emitError(where, "a name cannot be empty");
  return success();
}

ParseResult parseAxisLayout(AsmParser &parser, TensorType &type) {
  SMLoc where = parser.getCurrentLocation();
  std::string axis;
  StringRef kind;
  if (parser.parseKeywordOrString(&axis) || parser.parseColon() ||
      parser.parseKeyword(&kind))
    return failure();
  AxisLayout layout{parser.getBuilder().getStringAttr(axis),
                    llvm::StringSwitch<LayoutKind>(kind)
                        .Case("varying", LayoutKind::Varying)
                        .Case("partial", LayoutKind::Partial)
                        .Case("split", LayoutKind::Split)
                        .Default(LayoutKind::Replicated)};
  if (layout.kind == LayoutKind::Replicated)
    return parser.emitError(where, "expected varying, partial or split");
  if (layout.kind == LayoutKind::Split) {
    if (parser.parseInteger(layout.dim))
      return failure();
    if (layout.dim < 0 || layout.dim >= type.getRank())
      return parser.emitError(where, "there is no dimension ") << layout.dim;
  }
  type = type.withAxis(layout);
  return success();
}

ParseResult checkShape(AsmParser &parser, SMLoc where, ArrayRef<Size> shape) {
  auto refuse = [&](int64_t limit, StringRef what) {
    return parser.emitError(where, "this tensor is too large: it passes the ")
           << "limit of " << limit << " " << what;
  };
  if (std::ssize(shape) > limits::tensorRank)
    return refuse(limits::tensorRank, "dimensions; merge some");
  int64_t elements = 1;
  Size count = 1;
  for (Size size : shape) {
    int64_t known = size.getConstant().value_or(1);
    if (known < 0)
      return parser.emitError(where, "a size cannot be negative");
    if (llvm::MulOverflow(elements, known, elements) ||
        elements > limits::tensorElements)
      return refuse(limits::tensorElements, "elements; divide it");
    count = count * size;
    if (std::ssize(count.getTerms()) > limits::sizeTerms)
      return refuse(limits::sizeTerms,
                    "terms in the product of its sizes; simplify them");
    if (std::ssize(count.str()) > limits::sizeCharacters)
      return refuse(limits::sizeCharacters,
                    "characters in the product of its sizes; simplify them");
  }
  return success();
}

ParseResult parseTensor(AsmParser &parser, TensorType &type) {
  SMLoc where = parser.getCurrentLocation();
  Type element;
  Shape shape;
  if (parser.parseType(element) ||
      parser.parseCommaSeparatedList(AsmParser::Delimiter::Square, [&] {
        return parseSize(parser, shape.emplace_back());
      }))
    return failure();
  if (!isElementType(element))
    return parser.emitError(where, "unsupported element type ") << element;
  if (checkShape(parser, where, shape))
    return failure();
  type = TensorType::get(parser.getContext(), element, shape, {});
  if (failed(parser.parseOptionalLBrace()))
    return success();
  return failure(parser.parseCommaSeparatedList([&] {
    return parseAxisLayout(parser, type);
  }) || parser.parseRBrace());
}

/// Parses a type as signatures show it, without the dialect's prefix.
ParseResult parseShortType(AsmParser &parser, Type &type) {
  if (succeeded(parser.parseOptionalKeyword("call"))) {
    type = CallType::get(parser.getContext());
    return success();
  }
  if (succeeded(parser.parseOptionalKeyword("token"))) {
    type = TokenType::parse(parser);
    return success(type != nullptr);
  }
  TensorType tensor;
  if (parseTensor(parser, tensor))
    return failure();
  type = tensor;
  return success();
}

ParseResult parseShortTypes(AsmParser &parser, AsmParser::Delimiter delimiter,
                            SmallVectorImpl<Type> &types) {
  return parser.parseCommaSeparatedList(
      delimiter, [&] { return parseShortType(parser, types.emplace_back()); });
}

/// Parses `: type`, or `: (types) -> types`, and resolves the operands.
ParseResult parseSignature(OpAsmParser &parser, OperationState &state,
                           ArrayRef<OpAsmParser::UnresolvedOperand> operands) {
  SMLoc where = parser.getCurrentLocation();
  SmallVector<Type> types;
  if (parser.parseColon() ||
      parseShortTypes(parser, AsmParser::Delimiter::OptionalParen, types))
    return failure();
  if (succeeded(parser.parseOptionalArrow())) {
    bool none = succeeded(parser.parseOptionalLParen());
    if (none ? parser.parseRParen()
             : parseShortTypes(parser, AsmParser::Delimiter::None, state.types))
      return failure();
  } else {
    Type type;
    if (!types.empty())
      return parser.parseArrow();
    if (parseShortType(parser, type))
      return failure();
    types.assign(operands.size(), type);
    if (!state.name.hasTrait<OpTrait::ZeroResults>())
      state.addTypes(type);
  }
  return parser.resolveOperands(operands, types, where, state.operands);
}

void printTypes(OpAsmPrinter &printer, TypeRange types) {
  llvm::interleaveComma(types, printer,
                        [&](Type type) { printer << describe(type); });
}

void printSignature(OpAsmPrinter &printer, Operation *op) {
  SmallVector<Type> all(op->getOperandTypes());
  llvm::append_range(all, op->getResultTypes());
  size_t implied = op->hasTrait<OpTrait::ZeroResults>() ? 0 : 1;
  printer << " : ";
  if (!all.empty() && llvm::all_equal(all) && op->getNumResults() == implied) {
    printer << describe(all.front());
    return;
  }
  printer << "(";
  printTypes(printer, op->getOperandTypes());
  printer << ") -> " << (op->getNumResults() ? "" : "()");
  printTypes(printer, op->getResultTypes());
}

/// A bare number parses as i64 or f64.
void printValue(OpAsmPrinter &printer, Attribute value) {
  auto real = dyn_cast<FloatAttr>(value);
  auto integer = dyn_cast<IntegerAttr>(value);
  if (integer && integer.getType().isSignlessInteger(64)) {
    printer << integer.getInt();
  } else if (real && real.getType().isF64() && real.getValue().isFinite()) {
    // The fewest digits that read back the same, with the point that MLIR
    // needs.
    std::array<char, 32> digits{};
    std::to_chars(digits.begin(), digits.end(), real.getValueAsDouble());
    std::string text = digits.data();
    if (text.find('.') == std::string::npos)
      text.insert(std::min(text.find('e'), text.size()), ".0");
    printer << text;
  } else {
    printer << value;
  }
}

/// Parses attributes, and checks their kinds before they become properties.
ParseResult parseAttributes(OpAsmParser &parser, OperationState &state) {
  SMLoc where = parser.getCurrentLocation();
  if (parser.parseOptionalAttrDict(state.attributes))
    return failure();
  for (NamedAttribute attribute : state.attributes)
    if (!llvm::is_contained(state.name.getAttributeNames(),
                            attribute.getName()) &&
        attribute.getName() != transposedAttrName &&
        attribute.getName() != streamAttrName)
      return parser.emitError(where)
             << "'" << state.name << "' has no attribute "
             << attribute.getName();
  return state.name.verifyInherentAttrs(state.attributes, [&] {
    return parser.emitError(where) << "'" << state.name << "' op ";
  });
}

/// Parses `@name {attributes} : type`.
ParseResult parseDeclaration(OpAsmParser &parser, OperationState &state) {
  StringAttr name;
  TensorType type;
  if (parseName(parser, name, state) || parseAttributes(parser, state) ||
      parser.parseColon() || parseTensor(parser, type))
    return failure();
  state.attributes.set("type", TypeAttr::get(type));
  return success();
}

void printDeclaration(OpAsmPrinter &printer, Operation *op, TensorType type) {
  printer << " ";
  printer.printSymbolName(SymbolTable::getSymbolName(op));
  printer.printOptionalAttrDict(op->getAttrs(), {"sym_name", "type"});
  printer << " : " << describe(type);
}

} // namespace

std::string describe(Type type) {
  if (isa<CallType>(type))
    return "call";
  if (auto token = dyn_cast<TokenType>(type))
    return "token<" + describe(token.getPayload()) + ">";
  std::string text;
  llvm::raw_string_ostream out(text);
  auto tensor = dyn_cast<TensorType>(type);
  if (!tensor) {
    out << type;
    return text;
  }
  out << tensor.getElementType() << "[";
  llvm::interleaveComma(tensor.getShape(), out,
                        [&](Size size) { out << size.str(); });
  out << "]";
  if (tensor.getLayout().empty())
    return text;
  out << "{";
  llvm::interleaveComma(tensor.getLayout(), out, [&](const AxisLayout &layout) {
    // The levels of an axis, "dp%2" and "dp/2", are no bare words.
    StringRef axis = layout.axis.getValue();
    StringRef quote = axis.find_first_of("%/") == StringRef::npos ? "" : "\"";
    out << quote << axis << quote << ": ";
    if (layout.kind == LayoutKind::Split)
      out << "split " << layout.dim;
    else
      out << (layout.kind == LayoutKind::Varying ? "varying" : "partial");
  });
  out << "}";
  return text;
}

Origin::Origin(Location location) {
  while (true) {
    if (auto fused = dyn_cast<FusedLoc>(location);
        fused && !fused.getLocations().empty()) {
      location = fused.getLocations().front();
      continue;
    }
    auto named = dyn_cast<NameLoc>(location);
    if (!named)
      break;
    if (named.getName() == "grad")
      backward = true;
    else if (named.getName() != recomputedName && module.empty())
      module = named.getName();
    location = named.getChildLoc();
  }
  if (auto place = dyn_cast<FileLineColLoc>(location)) {
    file = place.getFilename();
    line = place.getLine();
  }
}

std::string describe(Location location) {
  if (auto file = dyn_cast<FileLineColLoc>(location))
    return file.getFilename().str() + ":" + std::to_string(file.getLine());
  if (auto fused = dyn_cast<FusedLoc>(location);
      fused && !fused.getLocations().empty())
    return describe(fused.getLocations().front());
  auto named = dyn_cast<NameLoc>(location);
  if (!named)
    return "";
  std::string name = named.getName().str();
  std::string inner = describe(named.getChildLoc());
  if (name.empty() || inner.empty())
    return name + inner;
  if (name == recomputedName)
    return "recomputed " + inner;
  return name == "grad" ? "gradient of " + inner : name + " (" + inner + ")";
}

Attribute SplitAttr::parse(AsmParser &parser, Type) {
  constexpr int64_t maxRanks = 1 << 12;
  SMLoc where = parser.getCurrentLocation();
  StringRef axis;
  int64_t ranks = 0, dim = 0;
  SmallVector<Segment> segments;
  Size repeats = 1;
  auto parseSegment = [&]() -> ParseResult {
    Segment &segment = segments.emplace_back();
    if (parseSize(parser, segment.count) || parser.parseKeyword("of") ||
        parseSize(parser, segment.granule))
      return failure();
    segment.reversed = succeeded(parser.parseOptionalKeyword("reversed"));
    return success();
  };
  if (parser.parseLess() || parser.parseKeyword(&axis) || parser.parseEqual() ||
      parser.parseInteger(ranks) || parser.parseComma() ||
      parser.parseKeyword("dim") || parser.parseInteger(dim) ||
      parser.parseComma() ||
      parser.parseCommaSeparatedList(AsmParser::Delimiter::Square,
                                     parseSegment) ||
      (succeeded(parser.parseOptionalKeyword("times")) &&
       parseSize(parser, repeats)) ||
      parser.parseGreater())
    return {};
  if (ranks < 1 || ranks > maxRanks || dim < 0 || segments.empty() ||
      !(sharesBatch(axis) || axis == expertAxis)) {
    parser.emitError(where, "a split needs the axis sp, tp or ep with 1 to ")
        << maxRanks << " ranks, a dimension and a segment";
    return {};
  }
  return make({parser.getBuilder().getStringAttr(axis), ranks}, dim, segments,
              repeats);
}

void SplitAttr::print(AsmPrinter &printer) const {
  printer << "<" << getAxis().getValue() << " = " << getRanks() << ", dim "
          << getDim() << ", [";
  llvm::interleaveComma(getSegments(), printer, [&](const Segment &segment) {
    printer << segment.count.str() << " of " << segment.granule.str()
            << (segment.reversed ? " reversed" : "");
  });
  printer << "]";
  if (getRepeats() != 1)
    printer << " times " << getRepeats().str();
  printer << ">";
}

Attribute MeshAttr::parse(AsmParser &parser, Type) {
  SmallVector<MeshAxis> axes;
  int64_t ranks = 1;
  auto parseAxis = [&]() -> ParseResult {
    SMLoc where = parser.getCurrentLocation();
    StringRef name;
    int64_t size = 0;
    if (parser.parseKeyword(&name) || parser.parseEqual() ||
        parser.parseInteger(size))
      return failure();
    if (size < 1 || size > limits::ranks / ranks)
      return parser.emitError(where, "a mesh has 1 to ")
             << limits::ranks << " ranks";
    if (llvm::any_of(axes, [&](MeshAxis axis) { return axis.name == name; }))
      return parser.emitError(where, "two axes are named ") << name;
    ranks *= size;
    axes.push_back({parser.getBuilder().getStringAttr(name), size});
    return success();
  };
  if (parser.parseCommaSeparatedList(AsmParser::Delimiter::LessGreater,
                                     parseAxis))
    return {};
  return get(parser.getContext(), axes);
}

void MeshAttr::print(AsmPrinter &printer) const {
  printer << "<";
  llvm::interleaveComma(getAxes(), printer, [&](const MeshAxis &axis) {
    printer << axis.name.getValue() << " = " << axis.size;
  });
  printer << ">";
}

Type TensorType::parse(AsmParser &parser) {
  TensorType type;
  if (parser.parseLess() || parseTensor(parser, type) || parser.parseGreater())
    return {};
  return type;
}

void TensorType::print(AsmPrinter &printer) const {
  printer << "<" << describe(*this) << ">";
}

Type TokenType::parse(AsmParser &parser) {
  Type payload = TensorType::parse(parser);
  if (!payload)
    return {};
  return get(parser.getContext(), mlir::cast<TensorType>(payload));
}

void TokenType::print(AsmPrinter &printer) const {
  getPayload().print(printer);
}

ParseResult parseCommonSyntax(OpAsmParser &parser, OperationState &state) {
  StringAttr target;
  if (succeeded(parser.parseOptionalSymbolName(target)))
    state.addAttribute("target", FlatSymbolRefAttr::get(target));
  SmallVector<OpAsmParser::UnresolvedOperand> operands;
  return failure(parser.parseOperandList(operands) ||
                 parseAttributes(parser, state) ||
                 parseSignature(parser, state, operands));
}

void printCommonSyntax(OpAsmPrinter &printer, Operation *op) {
  if (Attribute target = op->getAttr("target"))
    printer << " " << target;
  if (op->getNumOperands())
    printer << " " << op->getOperands();
  SmallVector<NamedAttribute> attributes(op->getAttrs());
  llvm::erase_if(attributes, [](NamedAttribute attribute) {
    return attribute.getName() == "target";
  });
  if (!attributes.empty()) {
    printer << " {";
    llvm::interleaveComma(attributes, printer, [&](NamedAttribute attribute) {
      printer << attribute.getName().getValue();
      if (isa<UnitAttr>(attribute.getValue()))
        return;
      printer << " = ";
      printValue(printer, attribute.getValue());
    });
    printer << "}";
  }
  printSignature(printer, op);
}

ParseResult ParameterOp::parse(OpAsmParser &parser, OperationState &state) {
  return parseDeclaration(parser, state);
}

void ParameterOp::print(OpAsmPrinter &printer) {
  printDeclaration(printer, *this, getType());
}

ParseResult BucketOp::parse(OpAsmParser &parser, OperationState &state) {
  return parseDeclaration(parser, state);
}

void BucketOp::print(OpAsmPrinter &printer) {
  printDeclaration(printer, *this, getType());
}

ParseResult FuncOp::parse(OpAsmParser &parser, OperationState &state) {
  if (succeeded(parser.parseOptionalKeyword("private")))
    state.addAttribute("sym_visibility",
                       parser.getBuilder().getStringAttr("private"));
  StringAttr name;
  Region *region = state.addRegion();
  if (parseName(parser, name, state) || parser.parseRegion(*region))
    return failure();
  if (region->empty())
    region->emplaceBlock();
  return success();
}

void FuncOp::print(OpAsmPrinter &printer) {
  printer << (isPrivate() ? " private " : " ");
  printer.printSymbolName(getSymName());
  printer << " ";
  printer.printRegion(getRegion());
}

// dsx.fusion (%arg0 = %x, ...) : signature { ... }
ParseResult FusionOp::parse(OpAsmParser &parser, OperationState &state) {
  SmallVector<OpAsmParser::Argument> arguments;
  SmallVector<OpAsmParser::UnresolvedOperand> operands;
  if (parser.parseAssignmentList(arguments, operands) ||
      parseSignature(parser, state, operands))
    return failure();
  for (auto [argument, operand] : llvm::zip(arguments, state.operands))
    argument.type = operand.getType();
  // The keyword keeps the region's brace from being read as a layout.
  return failure(parser.parseKeyword("where") ||
                 parser.parseRegion(*state.addRegion(), arguments,
                                    /*enableNameShadowing=*/true));
}

void FusionOp::print(OpAsmPrinter &printer) {
  printer << " (";
  llvm::interleaveComma(llvm::zip(getBody()->getArguments(), getInputs()),
                        printer, [&](auto pair) {
                          printer << std::get<0>(pair) << " = "
                                  << std::get<1>(pair);
                        });
  printer << ")";
  printSignature(printer, *this);
  printer << " where ";
  printer.printRegion(getRegion(), /*printEntryBlockArgs=*/false);
}

} // namespace dsx
