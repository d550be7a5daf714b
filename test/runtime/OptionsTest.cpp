// Tests the checks of options, byte sizes and size expressions. test_options.py
// covers the messages.

#include "options/Checks.h"
#include "options/Fields.h"
#include "options/ScheduleKind.h"
#include "runtime/program/Sizes.h"
#include "runtime/program/Units.h"
#include "test/runtime/ProgramBuilder.h"

#include <google/protobuf/text_format.h>

using namespace dsx;

TEST(Options, ParsesByteSizes) {
  EXPECT_EQ(parseByteSize("40GiB"), int64_t{40} << 30);
  EXPECT_EQ(parseByteSize("1.5 GB"), 1'500'000'000);
  EXPECT_EQ(parseByteSize("1048576"), 1 << 20);
  for (const char *text : {"", "GiB", "-1", "nan", "inf", "1e30", "4 bits"})
    EXPECT_EQ(parseByteSize(text), std::nullopt) << text;
}

TEST(Options, PrintsAndParsesEachField) {
  for (const Field *field : listFields()) {
    if (!getAbout(field).has_help())
      continue;
    std::string text = field->type() == Field::TYPE_BOOL ? "true"
                       : field->is_repeated()            ? "3,5"
                                                         : "3";
    proto::Options options;
    EXPECT_TRUE(parseField(text, field, options)) << field->name();
    EXPECT_EQ(printField(options, field), text) << field->name();
    EXPECT_EQ(parseField("3 ranks", field, options),
              field->type() == Field::TYPE_STRING);
  }
}

TEST(Options, NameEachKindOfSchedule) {
  const Field *field =
      proto::Options::descriptor()->FindFieldByName("schedule");
  EXPECT_THAT(getAbout(field).choices(),
              testing::ElementsAreArray(kScheduleNames));
}

TEST(Options, RoundsByteSizesEitherWay) {
  for (int64_t bytes = 1; bytes < int64_t{1} << 50; bytes = 3 * bytes + 1) {
    auto exact = static_cast<double>(bytes);
    EXPECT_LE(parseByteSize(formatBytes(exact, Rounding::Down)), bytes);
    EXPECT_GE(parseByteSize(formatBytes(exact, Rounding::Up)), bytes);
  }
}

TEST(Options, NeedsAMeshThatDivides) {
  proto::Options options;
  options.set_dp(0);
  EXPECT_THAT(findOptionsError(options),
              testing::Optional(testing::HasSubstr("dp=0")));
  options.set_dp(6);
  options.set_zero(3);
  options.set_shard_size(3);
  EXPECT_EQ(findOptionsError(options), std::nullopt);
  options.set_shard_size(4);
  EXPECT_THAT(findOptionsError(options),
              testing::Optional(testing::HasSubstr("the 6 data ranks")));
}

static auto isRefusal(const std::string &text) {
  return testing::Optional(testing::HasSubstr(text));
}

TEST(Options, LimitsTheRanksThatSplit) {
  using proto::Options;
  for (auto [name, set] : {std::pair{"sp", &Options::set_sp},
                           {"tp", &Options::set_tp},
                           {"ep", &Options::set_ep}}) {
    Options options;
    options.set_dp(kMostSplitRanks);
    for (int ranks : {1, kMostSplitRanks}) {
      (options.*set)(ranks);
      EXPECT_EQ(findOptionsError(options), std::nullopt) << name;
    }
    for (int ranks : {-1, 0, kMostSplitRanks + 1}) {
      (options.*set)(ranks);
      EXPECT_THAT(findOptionsError(options),
                  isRefusal(concat(name, "=", ranks, " is not a number")));
    }
  }
}

TEST(Options, ARingNeedsSequenceParallelism) {
  proto::Options options;
  options.set_dp(1);
  options.set_sp_mode("ring");
  EXPECT_THAT(findOptionsError(options), isRefusal("sp_mode has no effect"));
  options.set_sp(2);
  EXPECT_EQ(findOptionsError(options), std::nullopt);
  options.set_sp_mode("star");
  EXPECT_THAT(findOptionsError(options), isRefusal("\"star\" is unknown"));
}

TEST(Options, ExpertsDivideTheDataRanksAndTheShards) {
  proto::Options options;
  options.set_dp(6);
  options.set_ep(4);
  EXPECT_THAT(findOptionsError(options),
              isRefusal("ep=4 does not divide the 6 data ranks"));
  options.set_ep(2);
  EXPECT_EQ(findOptionsError(options), std::nullopt);
  options.set_zero(3);
  options.set_shard_size(3);
  EXPECT_THAT(findOptionsError(options),
              isRefusal("ep=2 does not divide shard_size=3"));
}

TEST(Options, RefusesCompressionThatMakesNoSense) {
  auto check = [](const std::string &text) {
    proto::Options options;
    options.set_dp(2);
    EXPECT_TRUE(google::protobuf::TextFormat::MergeFromString(text, &options));
    return findOptionsError(options);
  };
  for (auto [text, reason] :
       {std::pair{"compress_weights: 'int4'", "\"int4\" is unknown; use int8"},
        {"compress_weights: 'int8'", "no effect with zero=0"},
        {"zero: 2 host_copy: true", "unless the backward gathers"},
        {"zero: 3 pp: 2 host_copy: true", "for each micro-batch"},
        {"fp8_matmul: true target: 'cuda:sm_80'", "sm_89 or later"},
        {"averaging: 'gossip'", "\"gossip\" is unknown"},
        {"averaging: 'shift_one' dp: 3", "pairs the data ranks"},
        {"averaging: 'shift_one' comm_hook: true", "each replace"},
        {"averaging: 'decentralized' zero: 1", "zero=1 splits"},
        {"local_gradients: true ep: 2", "drop ep"},
        {"comm_hook: true fp8_comm: true", "fp8_comm would compress"},
        {"comm_hook: true dp: 1 pp: 2", "averages nothing"}})
    EXPECT_THAT(check(text), isRefusal(reason));
  EXPECT_EQ(check("zero: 3 fp8_comm: true compress_grads: 'loco'"),
            std::nullopt);
  EXPECT_EQ(check("local_gradients: true fp8_comm: true tp: 2"), std::nullopt);
}

TEST(Sizes, RoundDownAndRefuseToOverflow) {
  auto evaluate = [](proto::Size::Kind kind, int64_t lhs, int64_t rhs) {
    ProgramBuilder builder;
    builder.symbol();
    builder.symbol();
    proto::Size &size = *builder.program.add_sizes();
    size.set_kind(kind);
    size.set_rhs(1);
    return evaluateSizes(builder.program, Shape{lhs, rhs}).back();
  };
  EXPECT_EQ(evaluate(proto::Size::FLOOR_DIV, -7, 2), -4);
  EXPECT_EQ(evaluate(proto::Size::FLOOR_DIV, 0, 0), 0);
  EXPECT_EQ(evaluate(proto::Size::MOD, -7, 2), 1);
  EXPECT_EQ(evaluate(proto::Size::MOD, 7, -2), -1);
  EXPECT_THAT([&] { evaluate(proto::Size::MUL, INT64_MAX, 2); },
              failsWith("overflows"));
  EXPECT_THAT([&] { evaluate(proto::Size::FLOOR_DIV, INT64_MIN, -1); },
              failsWith("overflows"));
}
