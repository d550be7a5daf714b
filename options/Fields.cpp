// Reads and writes options through Protobuf's reflection.

#include "options/Fields.h"

#include "runtime/program/Error.h"

#include <google/protobuf/text_format.h>

namespace dsx {

using google::protobuf::TextFormat;

std::vector<const Field *> listFields() {
  const auto *message = proto::Options::descriptor();
  std::vector<const Field *> fields(message->field_count());
  for (int index = 0; const Field *&field : fields)
    field = message->field(index++);
  return fields;
}

const proto::About &getAbout(const Field *field) {
  return field->options().GetExtension(proto::about);
}

std::string listChoices(const Field *field) {
  const auto &choices = getAbout(field).choices();
  std::string text = field->is_repeated() && !choices.empty() ? "any of " : "";
  const char *last = field->is_repeated() ? " and " : " or ";
  for (int index = 0; index < choices.size(); ++index)
    text += concat(index == 0                    ? ""
                   : index + 1 == choices.size() ? last
                                                 : ", ",
                   choices[index]);
  return text;
}

std::string describeField(const Field *field) {
  std::string text = getAbout(field).help(), choices = listChoices(field);
  if (!choices.empty())
    text += ". It takes " + choices;
  if (field->has_default_value() && getAbout(field).keyword() &&
      field->type() != Field::TYPE_BOOL)
    text += ". The default is " + printField({}, field);
  return text;
}

std::vector<std::string> listValues(const proto::Options &options,
                                    const Field *field) {
  const auto *reflection = proto::Options::GetReflection();
  bool isList = field->is_repeated();
  std::vector<std::string> items(isList ? reflection->FieldSize(options, field)
                                        : 1);
  for (int index = 0; index < std::ssize(items); ++index)
    if (field->type() != Field::TYPE_STRING)
      TextFormat::PrintFieldValueToString(options, field, isList ? index : -1,
                                          &items[index]);
    else
      items[index] = isList
                         ? reflection->GetRepeatedString(options, field, index)
                         : reflection->GetString(options, field);
  return items;
}

std::string printField(const proto::Options &options, const Field *field) {
  std::string text;
  for (const std::string &item : listValues(options, field))
    text += "," + item;
  return text.erase(0, 1);
}

bool parseField(const std::string &text, const Field *field,
                proto::Options &options) {
  const auto *reflection = proto::Options::GetReflection();
  google::protobuf::LogSilencer silence;
  reflection->ClearField(&options, field);
  if (!field->is_repeated() && field->type() == Field::TYPE_STRING) {
    reflection->SetString(&options, field, text);
    return true;
  }
  if (!field->is_repeated())
    return TextFormat::ParseFieldValueFromString(text, field, &options);
  std::istringstream items(text);
  for (std::string item; std::getline(items, item, ',');)
    if (field->type() == Field::TYPE_STRING)
      reflection->AddString(&options, field, item);
    else if (!TextFormat::ParseFieldValueFromString(item, field, &options))
      return false;
  return true;
}

} // namespace dsx
