// What options amount to, taken together.

#pragma once

#include "runtime/program/Options.pb.h"

#include <algorithm>

namespace dsx {

inline bool isOnGpu(const proto::Options &options) {
  return options.target() != "cpu";
}

inline bool compresses(const proto::Options &options) {
  return options.fp8_comm() || options.has_compress_grads() ||
         options.has_compress_weights() || options.has_reduce_dtype();
}

/// Whether tp's collectives can run beside computation.
inline bool mayOverlapTp(const proto::Options &options) {
  return options.tp() > 1 && !options.inspect() &&
         (isOnGpu(options) || options.background_transport());
}

/// Whether a program may leave out padding and tokens without a label. Whether
/// it does depends on the layout, and changes the rounding. Packed tokens also
/// no longer show which row they are of.
inline bool skipsTokens(const proto::Options &options) {
  return !options.fixed_sizes() && !options.reproducible() &&
         !options.inspect();
}

/// The CPU's own memory is the host's, so it can offload only to a disk.
inline bool canOffload(const proto::Options &options) {
  return options.has_offload_dir() || isOnGpu(options);
}

/// Whether "optimizer", "parameters" or "activations" are asked to, and can.
inline bool offloads(const proto::Options &options, std::string_view part) {
  return canOffload(options) && std::ranges::count(options.offload(), part) > 0;
}

inline bool plansMemory(const proto::Options &options) {
  return options.has_memory_budget() || options.recompute() == "full";
}

/// Whether all ranks need one memory plan, since it moves all-gathers among the
/// messages of experts, and may repeat those.
inline bool sharesMemoryPlan(const proto::Options &options) {
  return plansMemory(options) && options.ep() > 1 && options.zero() == 3;
}

/// Whether all ranks need the same size hints, since those sway what they send.
inline bool sharesSizeHints(const proto::Options &options) {
  return options.pp() > 1 || mayOverlapTp(options) || sharesMemoryPlan(options);
}

/// Clears what no pass will read, so that it does not keep programs apart in a
/// cache.
inline void dropUnused(proto::Options &options) {
  if (!sharesSizeHints(options))
    options.clear_size_hints();
  if (!options.has_memory_budget())
    options.clear_microbatches();
  if (plansMemory(options))
    return;
  options.clear_batch_sizes();
  options.clear_memory_plan();
  if (!sharesSizeHints(options))
    options.clear_rates();
}

} // namespace dsx
