// What a model costs a rank under each splitting, found from its sampled form.

#pragma once

#include "planner/Model.h"
#include "planner/ParallelConfig.h"

#include <variant>

namespace dsx {

/// Of the whole model and one micro-batch, before stages and ZeRO divide it.
struct Profile {
  /// In bytes.
  struct Weights {
    /// All as they are stored, and the part that is trained.
    double stored = 0, trained = 0;
    /// All in the type that they are gathered in.
    double sent = 0;
    /// The optimizer's state.
    double moments = 0;
    double tensors = 0;
  };

  /// With the collectives of tp, sp and ep, and none of the weights'.
  double forward = 0, backward = 0;
  /// How long those collectives keep the stream busy.
  double travelling = 0;
  double flops = 0;
  double saved = 0;
  /// Temporaries, inputs and outputs.
  double working = 0;
  /// What a stage would send to the next.
  double handed = 0;
  double largestGather = 0;
  Weights dense, experts;
};

class Profiles {
public:
  explicit Profiles(const Model &model) : model(model) {}

  /// Throws dsx::Error if the model cannot be split so. Jobs may differ in
  /// their sizes and their counts of ranks, but not in precision or device.
  const Profile &get(const Job &job, Splitting split,
                     RecomputeLevel recomputeLevel, int64_t rows);

  const Model &model;

private:
  /// A program, or why there is none.
  using Compiled = std::variant<proto::Program, std::string>;

  const proto::Program &compile(const Job &job, const ParallelConfig &config);

  std::map<std::tuple<Splitting, RecomputeLevel, bool, bool>, Compiled>
      programs;
  std::map<std::pair<const proto::Program *, std::vector<int64_t>>, Profile>
      profiles;
};

} // namespace dsx
