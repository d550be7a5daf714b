// Builds small programs by hand, so that the runtime is tested without the
// compiler.

#pragma once

#include "runtime/program/Error.h"
#include "runtime/program/Program.pb.h"

#include <gmock/gmock.h>

#include <vector>

namespace dsx {

using Shape = std::vector<int64_t>;

/// Makes a program whose one function is named "f".
class ProgramBuilder {
public:
  ProgramBuilder();

  int constant(int64_t value);
  int symbol();

  /// These return a view. It is contiguous unless `strides` are given.
  int bind(const Shape &shape, proto::ElementType type = proto::F32);
  int scratch(const Shape &shape);
  int view(int buffer, const Shape &shape, Shape strides = {},
           int64_t offset = 0, proto::ElementType type = proto::F32);

  int condition(proto::Condition::Kind kind);
  proto::Instruction &add(const std::vector<int> &inputs,
                          const std::vector<int> &outputs);
  /// Starts a collective over an axis of two ranks, and returns its index.
  int start(proto::Collective::Kind kind, const std::vector<int> &inputs,
            int output);
  proto::Instruction &wait(int instruction);

  /// Gives the program the kernel `count`, of Kernels.cpp or Kernels.ptx.
  void addKernels(bool forGpu);
  /// Its scalar is a new symbol.
  proto::Launch &launchCount(int values, int workers, int64_t work);

  proto::Function &getFunction() { return *program.mutable_functions(0); }

  proto::Program program;
};

/// Matches a function that throws dsx::Error with `text` in its message.
inline auto failsWith(const std::string &text) {
  return testing::ThrowsMessage<Error>(testing::HasSubstr(text));
}

} // namespace dsx
