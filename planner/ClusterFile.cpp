// A file is flattened to settings with dotted keys, which replace those of its
// base and are then read with their units.

#include "options/Checks.h"
#include "planner/Cluster.h"
#include "runtime/program/Error.h"
#include "runtime/program/InputFile.h"
#include "runtime/program/Target.h"
#include "runtime/program/Units.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/ConvertUTF.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/Path.h"
#include "llvm/Support/SourceMgr.h"
#include "llvm/Support/YAMLParser.h"

#include <charconv>
#include <cmath>
#include <map>
#include <set>

using namespace llvm;

namespace dsx {
namespace {

constexpr int64_t mostRanks = 1 << 20;
constexpr FileLimit fileLimit{
    1 << 16, "a cluster is a few lines such as `memory: 80 GB`"};

struct Setting {
  std::string value;
  /// The file and line.
  std::string place;
};
using Settings = std::map<std::string, Setting>;

class Parser {
public:
  explicit Parser(std::string path) : path(std::move(path)) {}

  Settings run() {
    std::string text = readInputFile(path, fileLimit), narrow;
    ArrayRef<char> bytes(text.data(), text.size());
    if (hasUTF16ByteOrderMark(bytes) && convertUTF16ToUTF8String(bytes, narrow))
      text = narrow;
    sources.setDiagHandler(
        [](const SMDiagnostic &found, void *self) {
          auto &parser = *static_cast<Parser *>(self);
          if (parser.problem.empty())
            parser.problem = concat(parser.path, ":", found.getLineNo(), ": ",
                                    found.getMessage().str());
        },
        this);
    yaml::Stream stream(text, sources);
    for (yaml::Document &document : stream)
      if (yaml::Node *root = document.getRoot();
          root && !isa<yaml::NullNode>(root))
        flatten(*root, "");
    checkSyntax();
    return settings;
  }

private:
  void checkSyntax() const {
    if (!problem.empty())
      fail(problem, "; a cluster is YAML, with lines such as `memory: 80 GB`");
  }

  std::string locate(yaml::Node &node) const {
    SMLoc start = node.getSourceRange().Start;
    return concat(path, ":",
                  start.isValid() ? sources.FindLineNumber(start) : 1);
  }

  void flatten(yaml::Node &node, const std::string &prefix) {
    auto *mapping = dyn_cast<yaml::MappingNode>(&node);
    if (!mapping)
      fail(locate(node), ": a cluster has lines such as `memory: 80 GB`");
    for (yaml::KeyValueNode &pair : *mapping) {
      auto *name = dyn_cast_or_null<yaml::ScalarNode>(pair.getKey());
      // To reach the value, the parser would recurse through all of the key.
      yaml::Node *value = name ? pair.getValue() : nullptr;
      checkSyntax();
      if (!name || !value)
        fail(locate(pair), ": a key must be a plain name");
      SmallString<64> storage;
      std::string key = prefix + name->getValue(storage).str();
      auto *scalar = dyn_cast<yaml::ScalarNode>(value);
      if (isa<yaml::MappingNode>(value) && prefix.empty())
        flatten(*value, key + ".");
      else if (!scalar)
        fail(locate(*name), ": `", key, "` needs one value, written out");
      else if (auto [earlier, first] = settings.try_emplace(
                   key, scalar->getValue(storage).trim().str(), locate(*name));
               !first)
        fail(locate(*name), ": `", key, "` is already set at ",
             earlier->second.place, "; keep one");
    }
  }

  std::string path, problem;
  SourceMgr sources;
  Settings settings;
};

/// A preset, or else a file, whose path starts from the folder `from`.
std::string findFile(StringRef name, const std::string &presets,
                     StringRef from) {
  std::string preset = presets + "/" + name.lower() + ".yaml";
  if (!name.contains('/') && sys::fs::is_regular_file(preset))
    return preset;
  SmallString<128> path(sys::path::is_absolute(name) ? "" : from);
  sys::path::append(path, name);
  if (sys::fs::exists(path))
    return path.str().str();
  std::set<std::string> known;
  std::error_code error;
  for (sys::fs::directory_iterator entry(presets, error), end;
       !error && entry != end; entry.increment(error))
    known.insert(sys::path::stem(entry->path()).str());
  fail("the cluster `", name.str(), "` is neither a file nor a preset; use ",
       join(known, ", "), " after a count of GPUs, as in 64xh100, or a file ",
       "from `dsx calibrate`");
}

Settings readSettings(const std::string &path, const std::string &presets,
                      int depth = 0) {
  constexpr int deepest = 8;
  Settings settings = Parser(path).run();
  if (auto base = settings.extract("base")) {
    if (depth == deepest)
      fail(base.mapped().place, ": the files are each other's `base`");
    settings.merge(readSettings(
        findFile(base.mapped().value, presets, sys::path::parent_path(path)),
        presets, depth + 1));
  }
  return settings;
}

enum class Unit : uint8_t { Count, Number, Share, Bytes, Time, Flops, Speed };

/// The value of one `word` in the unit's base, or 0 if there is no such word.
double findScale(Unit unit, StringRef word) {
  if (word.empty())
    return 1;
  if (unit == Unit::Share)
    return word == "%" ? 0.01 : 0;
  if (unit == Unit::Time) {
    static const std::map<StringRef, double> times{{"s", 1},     {"ms", 1e-3},
                                                   {"us", 1e-6}, {"µs", 1e-6},
                                                   {"μs", 1e-6}, {"ns", 1e-9}};
    return times.contains(word) ? times.at(word) : 0;
  }
  if (unit == Unit::Flops) {
    for (StringRef ending : {"flop/s", "flops/s", "flops"})
      if (word.consume_back_insensitive(ending))
        return word.equals_insensitive("p")
                   ? 1e15
                   : findScale(Unit::Bytes, word.str() + "B");
    return 0;
  }
  if (unit == Unit::Speed) {
    if (!word.consume_back("/s") && !word.consume_back("ps"))
      return 0;
    // "gb" could be bytes or bits.
    bool bits = word.consume_back("bit") ||
                (word != word.lower() && word.consume_back("b"));
    if (bits)
      return findScale(Unit::Bytes, word.str() + "B") / 8;
    return word.ends_with("B") ? findScale(Unit::Bytes, word) : 0;
  }
  return unit == Unit::Bytes
             ? static_cast<double>(parseByteSize("1" + word.str()).value_or(0))
             : 0;
}

/// Takes settings out one by one, so that those left are the unknown ones.
class Reader {
public:
  Reader(Settings settings, std::string path)
      : settings(std::move(settings)), path(std::move(path)) {}

  std::optional<Setting> take(const std::string &key) {
    known.push_back(key);
    auto found = settings.extract(key);
    return found ? std::optional(found.mapped()) : std::nullopt;
  }

  /// Without a `fallback` it must be there. Only one of 0 lets it be 0.
  double read(const std::string &key, Unit unit,
              std::optional<double> fallback = std::nullopt) {
    constexpr const char *examples[] = {
        "a whole number such as 8",
        "a number such as 128",
        "a share up to 1, such as 0.7",
        "a size such as 80 GB or 74 GiB",
        "a time such as 5 us",
        "a rate such as 989 TFLOP/s",
        "a rate such as 50 GB/s, or in bits 400 Gbit/s"};
    const char *example = examples[static_cast<int>(unit)];
    std::optional<Setting> setting = take(key);
    if (!setting && !fallback && missing.empty())
      missing = concat(path, " lacks `", key, "`, ", example,
                       "; add it, or a line such as `base: h100`");
    if (!setting)
      return fallback.value_or(1);
    StringRef text = setting->value;
    double number = NAN;
    const char *end = std::from_chars(text.begin(), text.end(), number).ptr;
    StringRef word = text.drop_front(end - text.begin()).trim();
    double scale = findScale(unit, word), value = number * scale;
    // 80 is far more likely to mean GB than bytes.
    bool lacksUnit =
        word.empty() && value != 0 &&
        (unit == Unit::Time ? value >= 1 : unit >= Unit::Bytes && value < 1e4);
    double most = unit == Unit::Share   ? 1
                  : unit == Unit::Count ? mostRanks
                                        : 0x1p62;
    if (scale == 0 || lacksUnit || !(value >= 0 && value <= most) ||
        (value == 0 && fallback != 0) ||
        (unit == Unit::Count && value != std::floor(value)))
      fail(setting->place, ": `", key, "` is `", setting->value,
           "`, and must be ", example);
    return value;
  }

  void finish() const {
    if (!settings.empty()) {
      const auto &[key, setting] = *settings.begin();
      std::string closest = std::ranges::min(known, {}, [&](StringRef name) {
        return name.edit_distance_insensitive(key);
      });
      fail(setting.place, ": a cluster has no key `", key, "`; did you mean `",
           closest, "`? The keys are ", join(known, ", "));
    }
    if (!missing.empty())
      fail(missing);
  }

private:
  Settings settings;
  std::string path, missing;
  std::vector<std::string> known{"base"};
};

Cluster::Connection readConnection(Reader &reader, const std::string &name,
                                   bool needed) {
  return {reader.read(name + ".bandwidth", Unit::Speed,
                      needed ? std::nullopt : std::optional(0.0)),
          reader.read(name + ".latency", Unit::Time, 0),
          reader.read(name + ".overlap", Unit::Share, 0)};
}

void readDevice(Reader &reader, Cluster &cluster) {
  if (std::optional<Setting> target = reader.take("target")) {
    proto::Options options;
    options.set_target(cluster.target = target->value);
    if (std::optional<std::string> error = findOptionsError(options))
      fail(target->place, ": ", *error);
  }
  cluster.memory = std::llround(reader.read("memory", Unit::Bytes));
  auto &[fp32, bf16, fp16, fp8] = cluster.peak;
  fp32 = reader.read("fp32", Unit::Flops);
  bf16 = reader.read("bf16", Unit::Flops, fp32);
  fp16 = reader.read("fp16", Unit::Flops, bf16);
  fp8 = reader.read("fp8", Unit::Flops, bf16);
  cluster.memoryBandwidth = reader.read("memory_bandwidth", Unit::Speed);
  cluster.cacheBytes = reader.read("cache", Unit::Bytes, 0);
  cluster.cacheBandwidth =
      reader.read("cache_bandwidth", Unit::Speed, cluster.memoryBandwidth);
  cluster.offloadBandwidth = reader.read("offload_bandwidth", Unit::Speed, 2e9);
  cluster.opOverhead = reader.read("op_overhead", Unit::Time, 0);
  cluster.halfSide = reader.read("half_side", Unit::Number, 0);
  cluster.halfLength = reader.read("half_length", Unit::Number, 0);
  auto share = [&](const std::string &key) {
    return reader.read("efficiency." + key, Unit::Share, 1);
  };
  cluster.efficiency = {share("matmul"), share("fp8"), share("attention"),
                        share("memory")};
}

} // namespace

Cluster readCluster(const std::string &spec, const std::string &presets) {
  StringRef name = spec;
  int64_t count = 0;
  if (sys::fs::is_regular_file(spec) || name.consumeInteger(10, count) ||
      !name.consume_front_insensitive("x"))
    std::tie(name, count) = std::pair(StringRef(spec), 0);
  else if (count < 1 || count > mostRanks)
    fail("the cluster `", spec, "` must have 1 to ", mostRanks, " ranks");
  std::string path = findFile(name, presets, "");
  Reader reader(readSettings(path, presets), path);

  Cluster cluster;
  cluster.name = name;
  cluster.hostRanks =
      std::llround(reader.read("ranks_per_host", Unit::Count, 1));
  int64_t hosts = std::llround(reader.read("hosts", Unit::Count, 1));
  cluster.ranks = count ? count : hosts * cluster.hostRanks;
  readDevice(reader, cluster);
  cluster.hostLink = readConnection(
      reader, "host_link", std::min(cluster.hostRanks, cluster.ranks) > 1);
  cluster.hostHop = reader.read("host_link.hop", Unit::Time, 0);
  cluster.network =
      readConnection(reader, "network", cluster.ranks > cluster.hostRanks);
  cluster.streams = std::llround(reader.read("streams", Unit::Count, 1));
  reader.finish();
  if (cluster.ranks > mostRanks)
    fail(path, " has ", cluster.ranks, " ranks; the most is ", mostRanks);
  if (cluster.ranks > cluster.hostRanks && cluster.ranks % cluster.hostRanks)
    fail(cluster.ranks, " ranks do not fill hosts of ", cluster.hostRanks,
         "; use a multiple, or a file with another `ranks_per_host`");
  return cluster;
}

} // namespace dsx
