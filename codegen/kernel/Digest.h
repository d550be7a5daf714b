// Names kernels and cache entries by their content.

#pragma once

#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/BLAKE3.h"

namespace dsx {

inline constexpr size_t digestLength = 20;

inline std::string digest(llvm::StringRef bytes) {
  return llvm::toHex(
      llvm::BLAKE3::hash<digestLength / 2>(llvm::arrayRefFromStringRef(bytes)),
      /*LowerCase=*/true);
}

} // namespace dsx
