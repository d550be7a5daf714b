// Where the matmuls of all experts are one call.

#pragma once

#include <cstdint>
#include <string_view>

namespace dsx {

/// Whether libtorch has a kernel for so many experts with weights of these
/// sides, in bf16. Elsewhere it loops on the host, as the runtime can itself.
inline bool hasGroupedMatmul(std::string_view chip, int64_t experts,
                             int64_t inputs, int64_t outputs) {
  return (chip == "sm_90" || chip == "sm_100") && experts < 1024 &&
         inputs % 8 == 0 && outputs % 8 == 0;
}

} // namespace dsx
