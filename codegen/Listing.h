// Prints a program's instructions for people to read.

#pragma once

#include "runtime/program/Program.pb.h"

#include "llvm/Support/raw_ostream.h"

namespace dsx {

/// One line for each instruction: `action inputs -> outputs`, with each view
/// shown as its buffer and any offset in bytes.
void printListing(const proto::Program &program, llvm::raw_ostream &out);

/// Each function's kernels and collectives by stream, with their sizes.
void printReport(const proto::Program &program, llvm::raw_ostream &out);

} // namespace dsx
