// What tests can ask of the doubles, and do to them. One library holds the
// doubles of the driver and of NCCL, and gives PyTorch a device named "gpu".

#pragma once

#include <cstdint>

extern "C" {
#pragma GCC visibility push(default)

/// Waits for all streams. Returns the first race, bad access or misuse since
/// the last call, or "".
const char *dsxTakeGpuFault();

/// How often the host has waited for a GPU.
int64_t dsxCountSynchronizations();
/// How often PyTorch's allocator has been told to free its cache.
int64_t dsxCountEmptyings();
int64_t dsxCountEventWaits();
/// Calls of libtorch's memory-efficient kernels (0), of flash (1) or of cuDNN
/// (2).
int64_t dsxCountAttention(int kernel);

/// The driver will ignore the event wait that has this number in the count.
void dsxDropEventWait(int64_t number);
/// The next collective on `device` never ends, and NCCL reports an error.
void dsxBreakNetwork(int device);
void dsxSetComputeCapability(int capability);

/// Makes a stream PyTorch's current one on `device`, for this thread. Number 0
/// is the default stream.
void dsxUseStream(int device, int number);

#pragma GCC visibility pop
}
