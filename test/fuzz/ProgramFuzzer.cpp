// Fuzzes the program loader, and all that the runtime works out from a program
// before it runs one. Each step may throw dsx::Error, and do nothing worse.

#include "runtime/executor/Plan.h"
#include "runtime/program/Error.h"
#include "runtime/program/Json.h"
#include "runtime/program/MemoryUsage.h"
#include "runtime/program/ModuleUsage.h"
#include "runtime/program/Names.h"
#include "runtime/program/ProgramFile.h"
#include "test/fuzz/Fuzzer.h"

#include <google/protobuf/empty.pb.h>
#include <google/protobuf/stubs/logging.h>

using namespace dsx;
using fuzz::Random;
using google::protobuf::Empty;
using google::protobuf::FieldDescriptor;
using Node = google::protobuf::Message;

namespace {

/// Parses what follows a file's header, whatever its checksum says.
bool parseUnchecked(std::string_view file, proto::Program &program) {
  static const size_t header = encodeProgram({}).size();
  return file.size() >= header &&
         program.ParseFromString(std::string(file.substr(header)));
}

/// Whether `step` ends without an error.
template <typename Step>
bool attempt(Step step) {
  try {
    step();
    return true;
  } catch (const Error &) {
    return false;
  }
}

void examine(const proto::Program &program, std::span<const int64_t> symbols) {
  for (const proto::Function &function : program.functions())
    attempt([&] { makePlan(program, function, symbols, /*rank=*/1); });
  attempt([&] { countMemoryUsage(program, symbols, /*accumulates=*/true); });
  attempt([&] { countRecomputedFlops(program, symbols); });
  attempt([&] { tabulateModuleUsage({program, symbols}); });
}

void listMessages(Node &message, std::vector<Node *> &found) {
  found.push_back(&message);
  const auto &access = *message.GetReflection();
  std::vector<const FieldDescriptor *> fields;
  access.ListFields(message, &fields);
  for (const FieldDescriptor *field : fields) {
    if (!field->message_type())
      continue;
    if (!field->is_repeated())
      listMessages(*access.MutableMessage(&message, field), found);
    else
      for (int index = 0; index < access.FieldSize(message, field); ++index)
        listMessages(*access.MutableRepeatedMessage(&message, field, index),
                     found);
  }
}

/// Sets a field or adds to it. Numbers go through the wire format, where all
/// integers, flags and enums look alike.
void addValue(Node &message, const FieldDescriptor *field, Random &random) {
  const auto &access = *message.GetReflection();
  if (field->message_type() && field->is_repeated()) {
    access.AddMessage(&message, field);
  } else if (field->message_type()) {
    access.MutableMessage(&message, field);
  } else {
    Empty holder;
    auto &added = *Empty::GetReflection()->MutableUnknownFields(&holder);
    int64_t number = fuzz::drawNumber(random);
    if (field->cpp_type() == FieldDescriptor::CPPTYPE_STRING)
      added.AddLengthDelimited(field->number(), std::string(number & 7, 'a'));
    else if (field->type() == FieldDescriptor::TYPE_DOUBLE)
      added.AddFixed64(field->number(), number);
    else
      added.AddVarint(field->number(), number);
    message.MergeFromString(holder.SerializeAsString());
  }
}

void editField(Node &message, Random &random) {
  const auto &type = *message.GetDescriptor();
  if (type.field_count() == 0)
    return;
  const FieldDescriptor *field = type.field(random() % type.field_count());
  const auto &access = *message.GetReflection();
  if (random() % 8 == 0)
    return access.ClearField(&message, field);
  int count = field->is_repeated() ? access.FieldSize(message, field) : 0;
  bool adds = count == 0 || random() % 3;
  if (adds)
    addValue(message, field, random);
  if (count == 0 || (adds && random() % 2))
    return;
  access.SwapElements(&message, field, random() % count, count - !adds);
  access.RemoveLast(&message, field);
}

} // namespace

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  google::protobuf::LogSilencer quiet;
  std::string_view file = fuzz::view(data, size);
  proto::Program program;
  bool loads = attempt([&] { program = decodeProgram(file); }) ||
               (parseUnchecked(file, program) && attempt([&] {
                  program = decodeProgram(encodeProgram(program));
                }));
  if (!loads)
    return 0;
  attempt([&] { describeProgram(program); });
  for (const proto::Function &function : program.functions())
    for (const proto::Instruction &instruction : function.instructions())
      describeAction(function, instruction);
  for (int64_t value : {int64_t{0}, int64_t{6}, int64_t{1} << 28})
    examine(program, std::vector<int64_t>(8, value));
  return 0;
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t room,
                               unsigned seed) {
  google::protobuf::LogSilencer quiet;
  Random random(seed);
  proto::Program program;
  if (random() % 8 == 0 || !parseUnchecked(fuzz::view(data, size), program))
    return LLVMFuzzerMutate(data, size, room);
  // Kernels are most of a file, and nothing here looks into them.
  for (std::string *code : {program.mutable_host_code(), program.mutable_ptx()})
    code->resize(std::min<size_t>(code->size(), 1));
  std::vector<Node *> messages;
  listMessages(program, messages);
  editField(*messages[random() % messages.size()], random);
  return fuzz::store(encodeProgram(program), data, room);
}
