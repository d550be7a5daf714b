// Converts options from and to JSON, and program metadata to it.

#include "runtime/program/Json.h"

#include "runtime/program/Error.h"

#include <google/protobuf/util/json_util.h>

namespace dsx {

proto::Options parseOptionsJson(const std::string &json) {
  proto::Options options;
  auto status = google::protobuf::util::JsonStringToMessage(json, &options);
  if (!status.ok())
    fail("cannot read the options ", json, ": ", status.message());
  return options;
}

static std::string print(const google::protobuf::Message &message,
                         bool withDefaults) {
  google::protobuf::util::JsonPrintOptions style;
  style.always_print_primitive_fields = withDefaults;
  style.preserve_proto_field_names = true;
  std::string json;
  auto status =
      google::protobuf::util::MessageToJsonString(message, &json, style);
  if (!status.ok())
    fail("cannot print JSON: ", status.message());
  return json;
}

std::string printOptionsJson(const google::protobuf::Message &options) {
  return print(options, /*withDefaults=*/false);
}

std::string describeProgram(const proto::Program &program) {
  proto::Program outline;
  *outline.mutable_interface() = program.interface();
  outline.set_symbols(program.symbols());
  for (const proto::Function &function : program.functions()) {
    proto::Function &head = *outline.add_functions();
    head.set_name(function.name());
    head.set_random(function.random());
    if (function.has_pipeline_rank())
      head.set_pipeline_rank(function.pipeline_rank());
    *head.mutable_sends() = function.sends();
    *head.mutable_bindings() = function.bindings();
    *head.mutable_conditions() = function.conditions();
    *head.mutable_gradients() = function.gradients();
  }
  return print(outline, /*withDefaults=*/true);
}

} // namespace dsx
