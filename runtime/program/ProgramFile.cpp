// Wraps a Program message in the header that guards it.

#include "runtime/program/ProgramFile.h"

#include "runtime/program/Checksum.h"
#include "runtime/program/Error.h"
#include "runtime/program/Validation.h"

#include <google/protobuf/io/coded_stream.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cctype>
#include <cstring>

namespace dsx {
namespace {

constexpr std::string_view kMagic{"DSXP", 4};
constexpr uint32_t kFormatVersion = 1;
constexpr std::string_view kVersion = DSX_VERSION;

/// Later formats keep the first three fields, so that any release can say who
/// wrote a file.
struct Header {
  std::array<char, 4> magic;
  uint32_t format;
  std::array<char, 24> version;
  uint64_t length;
  uint64_t checksum;
};
static_assert(std::endian::native == std::endian::little);
static_assert(sizeof(Header) == 48 && kVersion.size() <= 24);

std::string readVersion(const Header &header) {
  std::string version;
  for (char letter : header.version)
    if (letter != 0)
      version += std::isprint(static_cast<uint8_t>(letter)) ? letter : '?';
  return version;
}

void checkLength(uint64_t length, const char *remedy) {
  if (length > kMostProgramBytes)
    fail("the program has ", length, " bytes, and the limit is ",
         kMostProgramBytes, "; ", remedy);
}

proto::Program parseBody(std::string_view body) {
  google::protobuf::io::CodedInputStream stream(
      reinterpret_cast<const uint8_t *>(body.data()),
      static_cast<int>(body.size()));
  stream.SetRecursionLimit(kMostProgramNesting);
  proto::Program program;
  if (!program.ParseFromCodedStream(&stream) || !stream.ConsumedEntireMessage())
    fail("the program is damaged: it does not parse, or nests deeper than the "
         "limit of ",
         kMostProgramNesting, "; compile it again");
  return program;
}

} // namespace

std::string encodeProgram(const proto::Program &program) {
  checkLength(program.ByteSizeLong(), "compile the model in parts");
  std::string body = program.SerializeAsString();
  Header header{{}, kFormatVersion, {}, body.size(), checksum(body)};
  std::ranges::copy(kMagic, header.magic.begin());
  std::ranges::copy(kVersion, header.version.begin());
  return std::string(reinterpret_cast<const char *>(&header), sizeof header) +
         body;
}

proto::Program decodeProgram(std::string_view bytes) {
  if (!kMagic.starts_with(bytes.substr(0, kMagic.size())))
    fail("this is not a dsx program; dsx-opt --emit=program writes one");
  Header header{};
  if (bytes.size() < sizeof header)
    fail("the program is cut short: it has ", bytes.size(),
         " bytes, less than its header; compile it again");
  std::memcpy(&header, bytes.data(), sizeof header);
  if (header.format != kFormatVersion || readVersion(header) != kVersion)
    fail("the program was written by dsx ", readVersion(header), " (format ",
         header.format, ") and this is dsx ", kVersion, " (format ",
         kFormatVersion, "); compile it again");

  checkLength(header.length, "it is damaged, so compile it again");
  std::string_view body = bytes.substr(sizeof header);
  if (body.size() < header.length)
    fail("the program is cut short: it has ", body.size(), " of ",
         header.length, " bytes; compile it again");
  if (body.size() != header.length || checksum(body) != header.checksum)
    fail("the program is damaged: its checksum is wrong; compile it again");
  proto::Program program = parseBody(body);
  validateProgram(program);
  return program;
}

} // namespace dsx
