// A loaded program, and the loop that runs its functions.

#pragma once

#include "runtime/executor/Backend.h"
#include "runtime/executor/Replays.h"
#include "runtime/transport/Mesh.h"

#include <atomic>
#include <list>
#include <mutex>
#include <optional>

namespace dsx {

/// The caller's contiguous tensor for a binding.
struct BoundTensor {
  std::byte *data;
  proto::ElementType type;
  int64_t elements;
};

struct Call {
  std::vector<int64_t> symbols;
  /// A binding that no instruction of this call uses may be absent.
  std::vector<std::optional<BoundTensor>> bindings;
  std::vector<bool> conditions;
  uint64_t seed = 0;
  /// May be null if no collective runs.
  Mesh *mesh = nullptr;
  /// From the outcome of the function before, such as a backward's forward.
  // NOLINTNEXTLINE(readability-redundant-member-init): so it can be left out.
  std::vector<int64_t> measured = {};
  /// Runs a CallBack.
  std::function<void(const proto::CallBack &, std::span<const Operand> inputs,
                     std::span<const Operand> outputs)>
      callBack = nullptr;
  /// Is shown each instruction that runs. Its result is held until that is
  /// over.
  std::function<std::shared_ptr<void>(const proto::Instruction &)> observe =
      nullptr;
};

/// What only the run of a function could tell.
struct Outcome {
  struct ActivationBuffer {
    std::shared_ptr<std::byte> memory;
    int64_t bytes = 0;
  };

  std::vector<int64_t> measured;
  /// The measured activation buffers that it allocated, by the index of their
  /// binding.
  std::map<int, ActivationBuffer> activationBuffers;
};

class Executable {
public:
  /// Validates and loads `program`. All members throw dsx::Error.
  Executable(proto::Program program, const BackendFactory &makeBackend);

  /// The rank in the job, which is 0 until this call, decides a rank's pieces.
  void setRank(int index);

  /// From now on, calls that repeat earlier ones replay what they can, unless
  /// they are observed.
  void setRecorder(Recorder given) { recorder = std::move(given); }
  /// The instructions that have run in replays.
  int64_t countReplayed() const { return replayed; }

  const proto::Program &getProgram() const { return program; }
  const proto::Function &getFunction(const std::string &name) const;
  std::shared_ptr<const Plan> getPlan(const std::string &name,
                                      const std::vector<int64_t> &symbols);

  /// Data ranks can run two programs side by side if this is the same for both.
  /// Those under FINISHING count only if it `finishes`.
  uint64_t getSignature(const std::vector<int64_t> &symbols, bool finishes);

  /// If the call has collectives and fails, so does the peers' call.
  Outcome run(const std::string &name, const Call &call);

private:
  struct Loaded {
    const proto::Function *function;
    /// By instruction; empty for those that the back end has no part in.
    std::vector<Backend::Action> actions;
    /// By buffer.
    std::map<int, std::byte *> literals;
    /// The most recently used comes first.
    std::list<std::pair<std::vector<int64_t>, std::shared_ptr<const Plan>>>
        plans;
    std::unique_ptr<Replays> replays = std::make_unique<Replays>();
  };
  class Run;

  Loaded load(const proto::Function &function);

  proto::Program program;
  std::unique_ptr<Backend> backend;
  std::map<std::string, Loaded> functions;
  std::mutex plansMutex;
  int rank = 0;
  Recorder recorder;
  std::atomic<int64_t> replayed = 0;
};

} // namespace dsx
