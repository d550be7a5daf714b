// The part of --emit=report that adds up what each function costs.

#pragma once

#include "runtime/program/OpCost.h"

#include "llvm/Support/raw_ostream.h"

namespace dsx {

void printTotals(const SizedProgram &sized, llvm::raw_ostream &out);

} // namespace dsx
