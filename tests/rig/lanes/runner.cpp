// Launches the C++ kernels on lanes.h. As a library, `launch` works on the caller's own memory.
//
// As a program, for a sanitizer, it reads launches from standard input. Each comes with every region of memory that it
// may touch. A region is copied to an allocation of its exact size, addresses are moved to match, and it is sent back.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "entries.h"

using namespace fusedpool;

template <class Args, void (*kKernel)(const Args&)>
static bool launch_as(i64 blocks, i64 seed, const char* words, i64 num_bytes) {
  Args args;
  if (num_bytes != sizeof args) std::abort();
  std::memcpy(&args, words, sizeof args);
  return run_grid(blocks, seed, [&] { kKernel(args); });
}

extern "C" __attribute__((visibility("default"))) bool launch(i64 code, i64 blocks, i64 seed, const char* words,
                                                              i64 num_bytes) {
#define FP_LAUNCHER(name) launch_as<name##_args, run_##name>,
  static constexpr decltype(&launch_as<free_args, run_free>) launchers[] = {FP_EACH_KERNEL(FP_LAUNCHER)};
  return launchers[code](blocks, seed, words, num_bytes);
}

struct Region {
  i64 address, size, holds_addresses;
  char* copy;
};

static void receive(void* data, i64 size) {
  if (size && std::fread(data, size, 1, stdin) != 1) std::exit(0);
}

static i64 receive() {
  i64 word;
  receive(&word, sizeof word);
  return word;
}

// Move each word that is an address from its region to the copy, or `back`.
static void relocate(i64* words, i64 count, const std::vector<Region>& regions, bool back) {
  for (i64* word = words; word < words + count; ++word) {
    for (const Region& region : regions) {
      const i64 from = back ? i64(region.copy) : region.address, to = back ? region.address : i64(region.copy);
      if (from <= *word && *word < from + region.size) {
        *word += to - from;
        break;
      }
    }
  }
}

int main() {
  for (;;) {
    const i64 code = receive(), blocks = receive(), seed = receive();
    std::vector<i64> words(receive());
    receive(words.data(), words.size() * sizeof(i64));
    std::vector<Region> regions(receive());
    for (Region& region : regions) {
      receive(&region, 3 * sizeof(i64));
      receive(region.copy = new char[region.size], region.size);
    }
    const auto relocate_regions = [&](bool back) {
      for (const Region& region : regions) {
        if (region.holds_addresses) relocate(reinterpret_cast<i64*>(region.copy), region.size / sizeof(i64), regions, back);
      }
    };
    relocate(words.data(), words.size(), regions, false);
    relocate_regions(false);
    if (!launch(code, blocks, seed, reinterpret_cast<char*>(words.data()), words.size() * sizeof(i64))) {
      return std::fputs("some lanes never reached a barrier", stderr);
    }
    relocate_regions(true);
    for (const Region& region : regions) {
      std::fwrite(region.copy, region.size, 1, stdout);
      delete[] region.copy;
    }
    std::fflush(stdout);
  }
}
