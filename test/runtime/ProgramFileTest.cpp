// Tests that damaged and ill-formed programs get an error, never a crash.

#include "runtime/program/ProgramFile.h"
#include "runtime/executor/Plan.h"
#include "runtime/program/MemoryUsage.h"
#include "runtime/program/ModuleUsage.h"
#include "runtime/program/Validation.h"
#include "test/runtime/ProgramBuilder.h"

#include <google/protobuf/stubs/logging.h>

#include <random>

using namespace dsx;

namespace {

/// Gathers a weight (views 0 and 1) and multiplies by it (views 2 and 3).
ProgramBuilder makeSample() {
  ProgramBuilder builder;
  int piece = builder.bind({8});
  int weight = builder.scratch({4, 4});
  int input = builder.bind({2, 4});
  int output = builder.bind({2, 4});
  builder.wait(builder.start(proto::Collective::ALL_GATHER, {piece}, weight));
  builder.add({input, weight}, {output}).mutable_matmul();
  return builder;
}

void plan(const proto::Program &program) {
  validateProgram(program);
  for (const proto::Function &function : program.functions())
    makePlan(program, function, Shape{3});
}

} // namespace

TEST(ProgramFile, RoundTrips) {
  proto::Program program = makeSample().program;
  EXPECT_EQ(decodeProgram(encodeProgram(program)).SerializeAsString(),
            program.SerializeAsString());
}

TEST(ProgramFile, RefusesEveryTruncationAndEveryFlippedBit) {
  std::string file = encodeProgram(makeSample().program);
  for (size_t index = 0; index < file.size(); ++index) {
    EXPECT_THAT([&] { decodeProgram(file.substr(0, index)); },
                failsWith("cut short"));
    for (int bit = 0; bit < 8; ++bit) {
      std::string damaged = file;
      damaged[index] = static_cast<char>(damaged[index] ^ (1 << bit));
      EXPECT_THROW(decodeProgram(damaged), Error) << index;
    }
  }
}

TEST(ProgramFile, NamesOtherVersionsAndOtherFiles) {
  std::string file = encodeProgram(makeSample().program);
  file[4] = 9;
  EXPECT_THAT([&] { decodeProgram(file); }, failsWith("(format 9)"));
  EXPECT_THAT([] { decodeProgram("module {}"); },
              failsWith("not a dsx program"));
}

TEST(ProgramFile, RefusesTooManyBytes) {
  proto::Program program = makeSample().program;
  std::string file = encodeProgram(program);
  uint64_t length = kMostProgramBytes + 1;
  file.replace(32, sizeof length, reinterpret_cast<const char *>(&length),
               sizeof length);
  EXPECT_THAT([&] { decodeProgram(file); },
              failsWith("has 268435457 bytes, and the limit is 268435456"));
  program.mutable_host_code()->resize(kMostProgramBytes);
  EXPECT_THAT([&] { encodeProgram(program); },
              failsWith("the limit is 268435456; compile the model in parts"));
}

TEST(ProgramFile, RefusesDeepNesting) {
  auto nest = [](int lists) {
    ProgramBuilder builder;
    auto *argument = builder.add({}, {}).mutable_dispatch()->add_arguments();
    for (int level = 0; level < lists; ++level)
      argument = argument->mutable_list()->add_items();
    return encodeProgram(builder.program);
  };
  // An argument lies four levels down, and each list takes two.
  EXPECT_NO_THROW(decodeProgram(nest(48)));
  EXPECT_THAT([&] { decodeProgram(nest(49)); },
              failsWith("nests deeper than the limit of 100"));
}

TEST(Validation, SurvivesRandomEdits) {
  google::protobuf::LogSilencer quiet;
  std::string original = makeSample().program.SerializeAsString();
  int refused = 0;
  for (unsigned seed = 0; seed < 20'000; ++seed) {
    std::mt19937 random(seed);
    std::string bytes = original;
    for (unsigned edit = 0; edit <= seed % 3; ++edit)
      bytes[random() % bytes.size()] = static_cast<char>(random() % 48);
    proto::Program program;
    try {
      if (program.ParseFromString(bytes))
        plan(program);
    } catch (const Error &) {
      ++refused;
    }
  }
  EXPECT_GT(refused, 1000);
}

TEST(Validation, NamesEachFault) {
  using Edit = std::function<void(ProgramBuilder &, proto::Function &)>;
  std::vector<std::pair<std::string, Edit>> faults{
      {"instruction 2: view 9 is out of range",
       [](auto &, auto &f) { f.mutable_instructions(2)->set_inputs(0, 9); }},
      {"it has 1 inputs but needs 2 to 3",
       [](auto &b, auto &) { b.add({2}, {3}).mutable_matmul(); }},
      {"condition 7 is out of range",
       [](auto &b, auto &) {
         b.add({2, 2}, {3}).mutable_matmul()->set_add_when(7);
       }},
      {"cannot go by rows",
       [](auto &, auto &f) {
         f.mutable_instructions(0)->mutable_collective()->set_by_rows(true);
       }},
      {"it has no action", [](auto &b, auto &) { b.add({}, {}); }},
      {"not marked as written",
       [](auto &, auto &f) { f.mutable_bindings(2)->set_written(false); }},
      {"never awaited",
       [](auto &b, auto &) { b.start(proto::Collective::ALL_REDUCE, {3}, 3); }},
      {"not a collective in flight", [](auto &b, auto &) { b.wait(0); }},
      {"under another condition",
       [](auto &b, auto &f) {
         f.mutable_instructions(1)->set_when(
             b.condition(proto::Condition::REDUCING));
       }},
      {"bucket0 (instruction 0) has it in flight",
       [](auto &, auto &f) { f.mutable_instructions()->SwapElements(1, 2); }},
      {"spans bytes 4 to 68 of buffer 1, which has 64",
       [](auto &b, auto &) { b.view(1, {16}, {}, 4); }},
      {"is negative", [](auto &b, auto &) { b.view(1, {2}, {-1}); }},
      {"overflows", [](auto &b, auto &) { b.view(1, {4}, {INT64_MAX}); }},
      {"must be 8 contiguous elements",
       [](auto &b, auto &f) {
         f.mutable_instructions(0)->set_inputs(0, b.view(0, {7}));
       }},
  };
  for (const auto &[message, edit] : faults) {
    ProgramBuilder builder = makeSample();
    edit(builder, builder.getFunction());
    EXPECT_THAT([&] { plan(builder.program); }, failsWith(message));
  }
}

TEST(Validation, JudgesRacesByBytes) {
  auto writeDuringReduction = [](int64_t offset) {
    ProgramBuilder builder;
    builder.add({}, {builder.scratch({8})}).mutable_copy();
    int half = builder.view(0, {4});
    int start = builder.start(proto::Collective::ALL_REDUCE, {half}, half);
    builder.add({}, {builder.view(0, {4}, {}, offset)}).mutable_copy();
    builder.wait(start);
    plan(builder.program);
  };
  EXPECT_NO_THROW(writeDuringReduction(16));
  EXPECT_THAT([&] { writeDuringReduction(12); }, failsWith("in flight"));
}

TEST(Validation, FindsNoRaceOnNothing) {
  auto moveTwice = [](int64_t elements) {
    ProgramBuilder builder;
    int from = builder.bind({elements}), to = builder.bind({elements});
    builder.add({from}, {to}).mutable_move();
    builder.add({from}, {to}).mutable_move();
    builder.wait(0);
    builder.wait(1);
    plan(builder.program);
  };
  EXPECT_NO_THROW(moveTwice(0));
  EXPECT_THAT([&] { moveTwice(1); },
              failsWith("a move (instruction 0) has it in flight"));
}

TEST(MemoryUsage, RefusesSumsThatOverflow) {
  ProgramBuilder inputs;
  inputs.bind({int64_t{1} << 60});
  inputs.bind({int64_t{1} << 60});
  inputs.getFunction().mutable_bindings(1)->set_index(1);
  EXPECT_THAT([&] { countMemoryUsage(inputs.program, Shape{3}, false); },
              failsWith("overflows"));

  ProgramBuilder weights;
  proto::Bucket &bucket = *weights.program.mutable_interface()->add_buckets();
  bucket.add_members()->set_elements(INT64_MAX);
  bucket.add_members()->set_elements(1);
  EXPECT_THAT([&] { countModuleUsage({weights.program, Shape{3}}); },
              failsWith("overflows"));
}

TEST(MemoryUsage, RefusesAttentionOfAnotherRank) {
  ProgramBuilder builder;
  int flat = builder.scratch({4});
  builder.add({flat, flat, flat}, {flat, flat}).mutable_attention();
  EXPECT_THAT([&] { countMemoryUsage(builder.program, Shape{3}, false); },
              failsWith("attention needs 4 dimensions, not 1"));
}

TEST(Plan, ACollectiveHoldsItsInputUntilTheWait) {
  ProgramBuilder builder;
  int input = builder.scratch({16});
  int other = builder.scratch({16});
  int start = builder.start(proto::Collective::REDUCE_SCATTER, {input},
                            builder.bind({8}));
  builder.add({}, {other}).mutable_copy();
  builder.wait(start);
  EXPECT_EQ(makePlan(builder.program, builder.getFunction(), {}).arenaBytes,
            128);
}
