// Encodes the leaves of a program.

#include "codegen/Tables.h"

using namespace mlir;

namespace dsx {
namespace {

bool encodeArgument(Attribute value, SizeTable &sizes,
                    proto::Argument &argument) {
  if (auto list = dyn_cast<ArrayAttr>(value)) {
    proto::Argument::List &items = *argument.mutable_list();
    return llvm::all_of(list, [&](Attribute item) {
      return encodeArgument(item, sizes, *items.add_items());
    });
  }
  if (auto type = dyn_cast<TypeAttr>(value)) {
    std::optional<proto::ElementType> element = encodeElement(type.getValue());
    if (element)
      argument.set_dtype(*element);
    return element.has_value();
  }
  if (auto boolean = dyn_cast<BoolAttr>(value))
    argument.set_boolean(boolean.getValue());
  else if (auto integer = dyn_cast<IntegerAttr>(value))
    argument.set_integer(integer.getInt());
  else if (auto real = dyn_cast<FloatAttr>(value))
    argument.set_real(real.getValueAsDouble());
  else if (auto text = dyn_cast<StringAttr>(value))
    argument.set_text(text.str());
  else if (auto size = dyn_cast<SizeAttr>(value))
    argument.set_symbolic_size(sizes.add(size.getValue()));
  else if (auto operand = dyn_cast<OperandAttr>(value))
    argument.set_input(static_cast<int32_t>(operand.getIndex()));
  return true;
}

} // namespace

int32_t SizeTable::addNode(proto::Size::Kind kind, int64_t lhs, int64_t rhs) {
  auto [node, first] =
      nodes.try_emplace({kind, lhs, rhs}, program.sizes_size());
  if (first) {
    proto::Size &size = *program.add_sizes();
    size.set_kind(kind);
    size.set_lhs(lhs);
    size.set_rhs(rhs);
  }
  return node->second;
}

int32_t SizeTable::addAtom(const Size::Atom &atom) {
  if (atom.kind == Size::Kind::Symbol) {
    auto number = static_cast<int32_t>(atom.lhs.getConstant().value_or(0));
    program.set_symbols(std::max(program.symbols(), number + 1));
    return addNode(proto::Size::SYMBOL, number);
  }
  if (atom.kind == Size::Kind::Measured) {
    auto number = static_cast<int32_t>(atom.lhs.getConstant().value_or(0));
    program.set_measured(std::max(program.measured(), number + 1));
    return addNode(proto::Size::MEASURED, number, add(atom.rhs));
  }
  if (atom.kind == Size::Kind::Place) {
    std::optional<int32_t> axis = findAxis(program.interface(), atom.text);
    return axis ? addNode(proto::Size::PLACE, *axis) : add(0);
  }
  if (atom.kind == Size::Kind::Piece) {
    Size each = ceilDiv(atom.lhs, atom.rhs.getConstant().value_or(1));
    Size left = Size::apply(Size::Kind::Max, atom.lhs - atom.place * each, 0);
    return add(Size::apply(Size::Kind::Min, each, left));
  }
  // In the order of Size::Kind.
  static constexpr proto::Size::Kind kinds[] = {
      proto::Size::SYMBOL, proto::Size::FLOOR_DIV, proto::Size::MOD,
      proto::Size::MIN, proto::Size::MAX};
  int32_t lhs = add(atom.lhs);
  return addNode(kinds[static_cast<size_t>(atom.kind)], lhs, add(atom.rhs));
}

int32_t SizeTable::add(Size size) {
  if (auto found = known.find(size); found != known.end())
    return found->second;
  int32_t sum = -1;
  for (const Size::Term &term : size.getTerms()) {
    int32_t product = addNode(proto::Size::CONSTANT, term.coefficient);
    for (const Size::Atom *factor : term.factors)
      product = addNode(proto::Size::MUL, product, addAtom(*factor));
    sum = sum < 0 ? product : addNode(proto::Size::ADD, sum, product);
  }
  return known[size] = sum;
}

std::optional<int32_t> findAxis(const proto::Interface &interface,
                                StringRef name) {
  for (auto [index, axis] : llvm::enumerate(interface.mesh()))
    if (axis.name() == name)
      return static_cast<int32_t>(index);
  return std::nullopt;
}

std::optional<proto::ElementType> encodeElement(Type type) {
  MLIRContext *context = type.getContext();
  Type f32 = Float32Type::get(context), f64 = Float64Type::get(context);
  auto integer = [&](unsigned bits) { return IntegerType::get(context, bits); };
  const std::pair<Type, proto::ElementType> known[] = {
      {f32, proto::F32},
      {f64, proto::F64},
      {Float16Type::get(context), proto::F16},
      {BFloat16Type::get(context), proto::BF16},
      {Float8E4M3FNType::get(context), proto::F8_E4M3},
      {Float8E5M2Type::get(context), proto::F8_E5M2},
      {integer(1), proto::BOOL},
      {IntegerType::get(context, 8, IntegerType::Unsigned), proto::U8},
      {integer(8), proto::I8},
      {integer(16), proto::I16},
      {integer(32), proto::I32},
      {integer(64), proto::I64},
      {ComplexType::get(f32), proto::C64},
      {ComplexType::get(f64), proto::C128}};
  for (auto [candidate, element] : known)
    if (candidate == type)
      return element;
  return std::nullopt;
}

std::string encodeLiteral(Attribute data, Type element) {
  std::string bytes;
  unsigned width = element.getIntOrFloatBitWidth();
  auto append = [&](uint64_t bits) {
    for (unsigned shift = 0; shift < width; shift += 8)
      bytes.push_back(static_cast<char>(bits >> shift));
  };
  if (auto reals = dyn_cast<DenseF64ArrayAttr>(data)) {
    for (double real : reals.asArrayRef()) {
      APFloat value(real);
      bool rounded = false;
      value.convert(cast<FloatType>(element).getFloatSemantics(),
                    APFloat::rmNearestTiesToEven, &rounded);
      append(value.bitcastToAPInt().getZExtValue());
    }
    return bytes;
  }
  for (int64_t integer : cast<DenseI64ArrayAttr>(data).asArrayRef())
    append(width == 1 ? integer != 0 : integer);
  return bytes;
}

LogicalResult encodeDispatch(AtenOp op, SizeTable &sizes,
                             proto::Dispatch &dispatch) {
  dispatch.set_op(op.getOp().str());
  for (Attribute value : op.getArgs())
    if (!encodeArgument(value, sizes, *dispatch.add_arguments()))
      return op.emitOpError("cannot pass ") << value;
  for (int64_t index : op.getWrites().value_or(ArrayRef<int64_t>()))
    dispatch.add_writes(static_cast<int32_t>(index));
  std::optional<ArrayRef<int64_t>> picks = op.getPicks();
  for (int64_t index : llvm::seq<int64_t>(op.getNumResults()))
    dispatch.add_picks(static_cast<int32_t>(picks ? (*picks)[index] : index));
  return success();
}

} // namespace dsx
