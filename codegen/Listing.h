// Prints a program's instructions for people to read.

#pragma once

#include "runtime/program/Program.pb.h"

#include "llvm/Support/raw_ostream.h"

#include <span>

namespace dsx {

/// One line for each instruction: `action inputs -> outputs`, with each view
/// shown as its buffer and any offset in bytes.
void printListing(const proto::Program &program, llvm::raw_ostream &out);

/// What each module takes, and each function's kernels and collectives by
/// stream. Bytes and FLOPs are those at `symbols`. Throws dsx::Error.
void printReport(const proto::Program &program,
                 std::span<const int64_t> symbols, llvm::raw_ostream &out);

} // namespace dsx
