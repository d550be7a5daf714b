// The size of each element type. It stands apart so that a library can use it
// without linking Protobuf.

#include "runtime/program/Error.h"
#include "runtime/program/Sizes.h"

namespace dsx {

int64_t getElementBytes(proto::ElementType type) {
  switch (type) {
  case proto::BOOL:
  case proto::U8:
  case proto::I8:
  case proto::F8_E4M3:
  case proto::F8_E5M2:
    return 1;
  case proto::F16:
  case proto::BF16:
  case proto::I16:
    return 2;
  case proto::F32:
  case proto::I32:
    return 4;
  case proto::F64:
  case proto::I64:
  case proto::C64:
    return 8;
  case proto::C128:
    return 16;
  default:
    fail("unknown element type ", static_cast<int>(type));
  }
}

} // namespace dsx
