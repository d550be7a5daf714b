// The instructions that libtorch computes on the CPU. Program.proto says what
// each one does.

#pragma once

#include "runtime/executor/Backend.h"

namespace dsx {

void runCopy(const Task &task);
void runMatmul(const Task &task);
void runEmbedding(const Task &task);
void runEmbeddingGrad(const Task &task);
void runAttention(const Task &task);

/// Throws dsx::Error if the dispatcher has no such op.
Backend::Action prepareDispatch(const proto::Dispatch &dispatch);

} // namespace dsx
