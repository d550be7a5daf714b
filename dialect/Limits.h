// The most that a model's file may hold. docs/limits.md lists these.

#pragma once

#include "llvm/ADT/StringRef.h"

#include <cstdint>
#include <optional>
#include <string>

namespace dsx::limits {

/// Of the file, both as it is and with its aliases written out.
inline constexpr int64_t fileBytes = int64_t{1} << 28;
/// Of one alias, written out.
inline constexpr int64_t aliasBytes = 1 << 20;
/// Brackets within brackets, counting those in aliases.
inline constexpr int nesting = 128;
/// Of a function, once its blocks are inlined.
inline constexpr int64_t ops = 1 << 22;

/// Of a mesh.
inline constexpr int64_t ranks = 1 << 20;

inline constexpr int64_t tensorRank = 32;
inline constexpr int64_t tensorElements = int64_t{1} << 48;

/// Of one size as it is written.
inline constexpr int sizeFactors = 200;
/// Of one size, or a tensor's number of elements, once it is multiplied out.
inline constexpr int64_t sizeTerms = 256;
inline constexpr int64_t sizeCharacters = 1 << 14;
inline constexpr int64_t symbols = 100000;

/// What passes a limit in a model's text, as "line:column: error: message".
/// MLIR's parser and printer recurse without a bound, so this comes first.
std::optional<std::string> findExcess(llvm::StringRef text);

} // namespace dsx::limits
