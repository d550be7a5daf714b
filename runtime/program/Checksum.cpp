// Implements the 64-bit FNV-1a hash.

#include "runtime/program/Checksum.h"

uint64_t dsx::checksum(std::string_view bytes, uint64_t before) {
  for (char byte : bytes)
    before = (before ^ static_cast<unsigned char>(byte)) * 0x100000001b3;
  return before;
}
