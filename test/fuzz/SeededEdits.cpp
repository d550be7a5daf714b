// Drives a fuzzer without libFuzzer: runs each file, and then a number of edits
// of it that are the same on every run. With 0 edits it replays a find.

#include "test/fuzz/Fuzzer.h"

#include <cstdlib>
#include <fstream>
#include <iostream>
#include <iterator>
#include <vector>

size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t room) {
  // NOLINTNEXTLINE(bugprone-random-generator-seed): runs must repeat.
  static dsx::fuzz::Random random;
  if (size == 0)
    return 0;
  size_t place = random() % size;
  if (random() % 8 == 0)
    return place;
  data[place] = data[random() % size];
  return size;
}

int main(int argc, char **argv) {
  if (argc < 3) {
    std::cerr << "usage: " << argv[0] << " EDITS FILE...\n";
    return EXIT_FAILURE;
  }
  unsigned long edits = std::strtoul(argv[1], nullptr, 10);
  for (int index = 2; index < argc; ++index) {
    std::ifstream file(argv[index], std::ios::binary);
    if (!file) {
      std::cerr << "cannot read " << argv[index] << "\n";
      return EXIT_FAILURE;
    }
    const std::vector<uint8_t> original(std::istreambuf_iterator<char>(file),
                                        {});
    LLVMFuzzerTestOneInput(original.data(), original.size());
    std::mt19937 seeds(index);
    for (unsigned long edit = 0; edit < edits; ++edit) {
      std::vector<uint8_t> data = original;
      size_t size = data.size();
      data.resize(2 * size);
      for (unsigned long step = 0; step <= edit % 3; ++step)
        size = LLVMFuzzerCustomMutator(data.data(), size, data.size(), seeds());
      LLVMFuzzerTestOneInput(data.data(), size);
    }
  }
  return EXIT_SUCCESS;
}
