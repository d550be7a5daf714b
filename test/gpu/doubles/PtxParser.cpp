// Turns PTX text into instructions on numbered registers.

#include "test/gpu/doubles/Ptx.h"

#include "runtime/program/Error.h"

#include <algorithm>
#include <cstring>
#include <optional>
#include <set>
#include <utility>

namespace dsx::doubles {
namespace {

using Word = std::string_view;

constexpr size_t kMostParameterBytes = 4096;

// clang-format off
/// In the order of Opcode.
const std::vector<Word> kOpcodes{
    "abs", "add", "addc", "and", "bar", "bfe", "bfi", "bra", "call", "clz",
    "copysign", "cos", "cvt", "cvta", "div", "ex2", "fma", "ld", "lg2", "mad",
    "madc", "max", "min", "mov", "mul", "neg", "not", "or", "prmt", "rcp", "rem",
    "ret", "rsqrt", "selp", "setp", "shf", "shfl", "shl", "shr", "sin", "sqrt",
    "st", "sub", "subc", "tanh", "xor"};

using enum Modifier;
const std::map<Word, std::vector<Modifier>> kModifiers{
    {"hi", {Hi}}, {"wide", {Wide}}, {"cc", {Cc}}, {"sat", {Sat}}, {"NaN", {NaN}},
    {"l", {Left}}, {"rz", {Rz}}, {"rm", {Rm}}, {"rp", {Rp}}, {"rni", {Rni}},
    {"rzi", {Rzi}}, {"rmi", {Rmi}}, {"rpi", {Rpi}},
    {"param", {Param}}, {"shared", {Shared}}, {"local", {Local}},
    {"eq", {Equal}}, {"ne", {Less, Greater}}, {"lt", {Less}}, {"gt", {Greater}},
    {"le", {Less, Equal}}, {"ge", {Greater, Equal}},
    {"equ", {Equal, Unordered}}, {"neu", {Less, Greater, Unordered}},
    {"ltu", {Less, Unordered}}, {"gtu", {Greater, Unordered}},
    {"leu", {Less, Equal, Unordered}}, {"geu", {Greater, Equal, Unordered}},
    {"num", {Less, Equal, Greater}}, {"nan", {Unordered}}};

/// Defaults, and words that change nothing that is modelled here.
const std::set<Word> kNeutral{
    "lo", "rn", "r", "wrap", "global", "to", "nc", "v2", "v4", "uni", "sync",
    "bfly", "approx", "full", "ftz"};
// clang-format on

std::vector<Word> split(Word text) {
  std::vector<Word> words;
  while (!text.empty()) {
    size_t length =
        std::max<size_t>(text.find_first_of(" \t\n,;:=+@!|()[]{}"), 1);
    if (text.starts_with("//"))
      length = text.find('\n');
    else if (Word(" \t\n,").find(text[0]) == Word::npos)
      words.push_back(text.substr(0, length));
    text.remove_prefix(std::min(length, text.size()));
  }
  return words;
}

std::optional<Type> parseType(Word word) {
  static const std::map<Word, Type::Kind> kKinds{{"b", Type::Kind::Unsigned},
                                                 {"u", Type::Kind::Unsigned},
                                                 {"s", Type::Kind::Signed},
                                                 {"f", Type::Kind::Float},
                                                 {"bf", Type::Kind::BFloat}};
  if (word == "pred")
    return Type{Type::Kind::Unsigned, 1};
  size_t digits = word.find_first_of("0123456789");
  if (digits == Word::npos || !kKinds.contains(word.substr(0, digits)) ||
      word == "f32x2")
    return std::nullopt;
  return Type{kKinds.at(word.substr(0, digits)),
              std::stoi(std::string(word.substr(digits))),
              word.ends_with("x2")};
}

uint64_t parseNumber(Word word) {
  bool real = word.starts_with("0f") || word.starts_with("0d");
  return std::stoull(std::string(word.substr(real ? 2 : 0)), nullptr,
                     real ? 16 : 0);
}

class Parser {
public:
  Parser(Word text, Stream &stream) : words(split(text)), stream(stream) {
    shared.registers.resize(Kernel::kBlocksRegister + 1);
  }

  Module run() {
    while (position < words.size()) {
      Word word = take();
      if (word == ".version" || word == ".address_size")
        take();
      else if (word == ".target")
        module.capability = static_cast<int>(parseNumber(take().substr(3)));
      else if (word == ".shared" || word == ".global" || word == ".const")
        parseVariable(word, shared);
      else if (word == ".func")
        parseFunction();
      else if (word == ".entry")
        entries.push_back(std::exchange(position, findEndOfBody()));
      else if (word != ".visible")
        fail("unexpected `", word, "`");
    }
    // A function may be defined after the kernels that call it.
    for (size_t entry : entries) {
      position = entry;
      parseKernel();
    }
    return std::move(module);
  }

private:
  struct Function {
    int entry;
    /// Where it returns to, its result if it has one, and its parameters.
    std::vector<int> registers;
  };

  Word take() {
    if (position == words.size())
      fail("the text ends too soon");
    return words[position++];
  }

  bool accept(Word word) {
    bool found = position < words.size() && words[position] == word;
    position += found ? 1 : 0;
    return found;
  }

  size_t findEndOfBody() {
    size_t start = position;
    while (take() != "{") {
    }
    for (int depth = 1; depth > 0;) {
      Word word = take();
      depth += (word == "{") - (word == "}");
    }
    return std::exchange(position, start);
  }

  int findRegister(Word name, Kernel &kernel) {
    auto [entry, added] = names.try_emplace(name, kernel.registers.size());
    if (added && symbols.contains(name))
      kernel.registers.push_back(symbols.at(name));
    else if (added && name.find_first_of("-0123456789") == 0)
      kernel.registers.push_back(parseNumber(name));
    else if (added)
      kernel.registers.push_back(~uint64_t{0});
    return entry->second;
  }

  /// Reads `.align 4 .b8 name[24] = {...};` after its state space.
  void parseVariable(Word space, Kernel &kernel) {
    if (accept(".align"))
      take();
    if (take() != ".b8")
      fail("a variable must be an array of bytes");
    Word name = take();
    take();
    auto bytes = static_cast<int64_t>(parseNumber(take()));
    std::vector<uint8_t> values;
    for (Word word = take(); word != ";"; word = take())
      if (std::isdigit(word[0]))
        values.push_back(parseNumber(word));
    if (space == ".shared" || space == ".local") {
      int64_t &used =
          space == ".shared" ? kernel.sharedBytes : kernel.localBytes;
      symbols[name] = std::exchange(used, (used + bytes + 63) / 64 * 64);
      return;
    }
    values.resize(bytes);
    symbols[name] = allocate(stream, bytes);
    block(stream.getMark());
    std::memcpy(findAllocation(stream.device, symbols[name]).data,
                values.data(), bytes);
  }

  /// The names in a list of parameters or arguments, after its `(`.
  std::vector<int> parseNames(Kernel &kernel) {
    std::vector<int> registers;
    for (Word word = take(); word != ")"; word = take())
      if (word[0] != '.' && !std::isdigit(word[0]))
        registers.push_back(findRegister(word, kernel));
    return registers;
  }

  void startBody() {
    names = {{"%tid.x", Kernel::kThreadRegister},
             {"%ctaid.x", Kernel::kBlockRegister},
             {"%nctaid.x", Kernel::kBlocksRegister}};
  }

  void parseFunction() {
    startBody();
    Function function{static_cast<int>(shared.code.size()),
                      {findRegister("return", shared)}};
    if (accept("("))
      function.registers.push_back(parseNames(shared).at(0));
    Word name = take();
    take();
    std::ranges::copy(parseNames(shared),
                      std::back_inserter(function.registers));
    if (accept(";"))
      return;
    parseBody(shared);
    functions[name] = function;
  }

  void parseKernel() {
    startBody();
    Kernel kernel = shared;
    kernel.name = take();
    kernel.entry = static_cast<int>(kernel.code.size());
    take();
    kernel.parameters = parseNames(kernel);
    if (kernel.parameters.size() * sizeof(uint64_t) > kMostParameterBytes)
      fail(kernel.name, " uses too much parameter space");
    if (accept(".maxntid"))
      kernel.mostThreads = static_cast<int>(parseNumber(take()));
    if (accept(".minnctapersm"))
      take();
    parseBody(kernel);
    module.kernels[kernel.name] = kernel;
  }

  void parseBody(Kernel &kernel) {
    labels.clear();
    branches.clear();
    for (size_t end = findEndOfBody(); position < end;) {
      Word word = take();
      if (word == ".local" || word == ".shared")
        parseVariable(word, kernel);
      else if (word[0] == '.')
        while (take() != ";") {
        }
      else if (accept(":"))
        labels[word] = static_cast<int64_t>(kernel.code.size());
      else if (word != "{" && word != "}")
        parseInstruction(word, kernel);
    }
    for (auto [index, label] : branches)
      kernel.code[index].offset = labels.at(label);
  }

  static void parseMnemonic(Word whole, Instruction &instruction) {
    Word rest = whole;
    auto next = [&] {
      Word part = rest.substr(0, rest.find('.'));
      rest.remove_prefix(std::min(rest.size(), part.size() + 1));
      return part;
    };
    auto opcode = std::ranges::find(kOpcodes, next());
    if (opcode == kOpcodes.end())
      fail("unknown instruction ", whole);
    instruction.opcode = static_cast<Opcode>(opcode - kOpcodes.begin());
    while (!rest.empty()) {
      Word part = next();
      if (std::optional<Type> type = parseType(part))
        (instruction.type.bits ? instruction.from : instruction.type) = *type;
      else if (kModifiers.contains(part))
        for (Modifier modifier : kModifiers.at(part))
          instruction.modifiers |= 1U << static_cast<int>(modifier);
      else if (!kNeutral.contains(part))
        fail("unknown instruction ", whole);
    }
  }

  /// A register, a vector of them, or an address. Adds it to `registers`.
  void parseOperand(Instruction &instruction, std::vector<int> &registers,
                    Kernel &kernel) {
    Word word = take();
    if (word == "{") {
      while (!accept("}"))
        registers.push_back(findRegister(take(), kernel));
    } else if (word == "[") {
      instruction.operands.push_back(findRegister(take(), kernel));
      if (accept("+"))
        instruction.offset = static_cast<int64_t>(parseNumber(take()));
      take();
    } else {
      registers.push_back(findRegister(word, kernel));
      // A shuffle may also say whether its lane was in range.
      if (accept("|"))
        take();
    }
  }

  /// Becomes moves around a jump, since functions do not recurse.
  void parseCall(Instruction call, Kernel &kernel) {
    std::vector<int> result =
        accept("(") ? parseNames(kernel) : std::vector<int>();
    const Function &function = functions.at(take());
    take();
    auto move = [&](int to, int from) {
      kernel.code.push_back(
          {Opcode::Mov, 0, {Type::Kind::Unsigned, 64}, {}, {to}, {from}});
    };
    size_t formal = 1 + result.size();
    for (int argument : parseNames(kernel))
      move(function.registers.at(formal++), argument);
    take();
    call.results = {function.registers[0]};
    call.offset = function.entry;
    kernel.code.push_back(call);
    for (int target : result)
      move(target, function.registers[1]);
  }

  void parseInstruction(Word word, Kernel &kernel) {
    Instruction instruction;
    if (word == "@") {
      instruction.guardValue = !accept("!");
      instruction.guard = findRegister(take(), kernel);
      word = take();
    }
    parseMnemonic(word, instruction);
    if (instruction.opcode == Opcode::Call)
      return parseCall(instruction, kernel);
    if (instruction.opcode == Opcode::Bra)
      branches.emplace_back(kernel.code.size(), take());
    else if (instruction.opcode == Opcode::Ret && names.contains("return"))
      instruction.operands = {names.at("return")};
    else if (instruction.opcode != Opcode::Ret)
      parseOperand(instruction, instruction.results, kernel);
    while (!accept(";"))
      parseOperand(instruction, instruction.operands, kernel);
    // Parameters are registers here.
    if (instruction.has(Param)) {
      if (instruction.opcode == Opcode::St) {
        instruction.results = {instruction.operands[0]};
        instruction.operands.erase(instruction.operands.begin());
      }
      if (instruction.offset != 0 || instruction.operands.size() != 1)
        fail("a parameter must be a scalar");
      instruction.opcode = Opcode::Mov;
    }
    kernel.code.push_back(std::move(instruction));
  }

  std::vector<Word> words;
  size_t position = 0;
  Stream &stream;
  Module module;
  /// What every kernel starts from: the module's functions and variables.
  Kernel shared;
  std::vector<size_t> entries;
  std::map<Word, uint64_t> symbols;
  std::map<Word, Function> functions;

  // Of the body that is being read.
  std::map<Word, int> names;
  std::map<Word, int64_t> labels;
  std::vector<std::pair<size_t, Word>> branches;
};

} // namespace

Module parsePtx(std::string_view text, Stream &stream) {
  return Parser(text, stream).run();
}

} // namespace dsx::doubles
