// Checks all that can be known of a program before its sizes are, so that the
// executor may trust every index in it.

#pragma once

#include "runtime/program/Program.pb.h"

#include <vector>

namespace dsx {

/// Throws dsx::Error, naming the first fault and where it is.
void validateProgram(const proto::Program &program);

/// An instruction that uses a buffer while a collective does, one of the two
/// writing. That is a race if their views share a byte.
struct Hazard {
  int instruction;
  int view;
  int collective;
  int collectiveView;
};

/// The hazards of a function whose indices are valid.
std::vector<Hazard> findHazards(const proto::Function &function);

/// Throws the error for a hazard that turned out to be a race.
[[noreturn]] void reportRace(const proto::Function &function,
                             const Hazard &hazard);

} // namespace dsx
