// The functions that dsx calls in the CUDA driver and in NCCL. They are looked
// up at run time, so that one build also works where neither is installed.

#pragma once

#include <cuda.h>
#include <nccl.h>

#include <string>

namespace dsx {

// Each entry has the rule of NVIDIA's documentation that its callers rely on.
// clang-format off
#define DSX_DRIVER_FUNCTIONS(X)                                                \
  X(cuInit)                     /* before all others; the flags must be 0 */   \
  X(cuGetErrorString)           /* gives null for an unknown code */           \
  X(cuDeviceGet)                /* numbers devices as PyTorch does */          \
  X(cuDeviceGetAttribute)                                                      \
  X(cuDeviceGetUuid)            /* tells MIG instances apart */                \
  X(cuDevicePrimaryCtxRetain)   /* PyTorch's context; does not push it */      \
  X(cuDevicePrimaryCtxRelease)                                                 \
  X(cuCtxPushCurrent)           /* for the calling thread only */              \
  X(cuCtxPopCurrent)                                                           \
  X(cuCtxSynchronize)                                                          \
  X(cuModuleLoadDataEx)         /* PTX must end in a null */                   \
  X(cuModuleUnload)             /* does not promise to wait for kernels */     \
  X(cuModuleGetFunction)                                                       \
  X(cuLaunchKernel)             /* copies the parameters; no empty grids */    \
  X(cuGraphLaunch)              /* after the graph's earlier launches */       \
  X(cuMemHostAlloc)             /* pinned; not zeroed */                       \
  X(cuMemHostGetDevicePointer)  /* needs the flag DEVICEMAP */                 \
  X(cuMemFreeHost)              /* does not promise to wait for copies */      \
  X(cuMemcpyAsync)              /* tells the direction from the addresses */   \
  X(cuStreamCreateWithPriority) /* clamps the priority; lower is sooner */     \
  X(cuStreamDestroy)            /* lets queued work finish */                  \
  X(cuStreamWaitEvent)          /* for what the event holds at this call */    \
  X(cuEventCreate)                                                             \
  X(cuEventRecord)              /* on a stream of the event's context */       \
  X(cuEventQuery)               /* NOT_READY is no error */                    \
  X(cuEventDestroy)             /* allowed before the event is reached */

#define DSX_NCCL_FUNCTIONS(X)                                                  \
  X(ncclGetErrorString)                                                        \
  X(ncclGetLastError)           /* may be about an earlier call */             \
  X(ncclGetUniqueId)            /* on one rank, for one communicator */        \
  X(ncclCommInitRankConfig)     /* on the current device; one rank a device */ \
  X(ncclCommGetAsyncError)      /* in progress: no other call, no kernel */    \
  X(ncclCommFinalize)           /* collective; does not block here */          \
  X(ncclCommDestroy)            /* local only after a finished Finalize */     \
  X(ncclCommAbort)              /* while no other call is under way */         \
  X(ncclAllGather)              /* counts one piece; in place at its offset */ \
  X(ncclReduceScatter)          /* counts one piece; ncclAvg for a mean */     \
  X(ncclReduce)                 /* needs an output only on the root */         \
  X(ncclAllReduce)                                                             \
  X(ncclBroadcast)                                                             \
  X(ncclSend)                   /* blocks the GPU until it is received, */     \
  X(ncclRecv)                   /* so crossing messages need a group */        \
  X(ncclGroupStart)                                                            \
  X(ncclGroupEnd)               /* queues the group's work */
// clang-format on

// cuda.h renames some functions to their current version, members included.
// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define DSX_DECLARE_FUNCTION(name) std::add_pointer_t<decltype(::name)> name;

/// Constructors throw dsx::Error if the library or a function is missing.
struct Driver {
  explicit Driver(const std::string &path);

  /// Throws dsx::Error, saying that it cannot do `action`, unless all is well.
  void check(CUresult result, std::string_view action) const;

  DSX_DRIVER_FUNCTIONS(DSX_DECLARE_FUNCTION)
};

struct Nccl {
  explicit Nccl(const std::string &path);

  /// Throws dsx::Error. A call that is still in progress has not failed.
  void check(ncclResult_t result) const;

  DSX_NCCL_FUNCTIONS(DSX_DECLARE_FUNCTION)
};

#undef DSX_DECLARE_FUNCTION

} // namespace dsx
