// The options one by one, as Options.proto declares them.

#pragma once

#include "runtime/program/Options.pb.h"

namespace dsx {

using Field = google::protobuf::FieldDescriptor;

std::vector<const Field *> listFields();
const proto::About &getAbout(const Field *field);

/// Such as "bf16 or fp16"; empty if any value will do.
std::string listChoices(const Field *field);
/// Its help, its choices and its default.
std::string describeField(const Field *field);

/// One, or each item of a list.
std::vector<std::string> listValues(const proto::Options &options,
                                    const Field *field);
/// As a flag takes it, with commas between the items of a list.
std::string printField(const proto::Options &options, const Field *field);
/// The reverse. Returns false if `text` is not of the field's type.
bool parseField(const std::string &text, const Field *field,
                proto::Options &options);

} // namespace dsx
