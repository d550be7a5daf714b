// Turns sizes, element types and attributes into their form in a program.

#pragma once

#include "dialect/Ops.h"
#include "runtime/program/Program.pb.h"

#include <map>
#include <unordered_map>

namespace dsx {

/// Program.sizes, with each distinct expression once.
class SizeTable {
public:
  explicit SizeTable(proto::Program &program) : program(program) {}

  /// The index of `size`.
  int32_t add(Size size);

private:
  struct Hash {
    size_t operator()(Size size) const { return hash_value(size); }
  };

  int32_t addAtom(const Size::Atom &atom);
  int32_t addNode(proto::Size::Kind kind, int64_t lhs, int64_t rhs = 0);

  proto::Program &program;
  std::map<std::tuple<int, int64_t, int64_t>, int32_t> nodes;
  std::unordered_map<Size, int32_t, Hash> known;
};

/// The index of the entry of Interface.mesh with this name.
std::optional<int32_t> findAxis(const proto::Interface &interface,
                                llvm::StringRef name);

/// Nothing if programs have no such element type.
std::optional<proto::ElementType> encodeElement(mlir::Type type);

/// The bytes of the array in a dsx.literal, as `element`s.
std::string encodeLiteral(mlir::Attribute data, mlir::Type element);

/// Fails, with an error, for an argument that the dispatcher cannot take.
mlir::LogicalResult encodeDispatch(AtenOp op, SizeTable &sizes,
                                   proto::Dispatch &dispatch);

} // namespace dsx
