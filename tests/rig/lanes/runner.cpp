// Runs launches that arrive on standard input, with all blocks at once, and sends back the memory that they changed.
//
// A launch is its kernel's name, the block count, the argument words, and every region of memory that it may touch.
// Each region is copied to an allocation of its exact size, and addresses are moved to match.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <string>
#include <thread>
#include <vector>

#include "kernels.h"

using namespace fusedpool;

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

static void relocate(i64* words, i64 count, const std::vector<Region>& regions) {
  for (i64* word = words; word < words + count; ++word) {
    for (const Region& region : regions) {
      if (region.address <= *word && *word < region.address + region.size) {
        *word += i64(region.copy) - region.address;
        break;
      }
    }
  }
}

template <class Args>
static void launch(void (*kernel)(const Args&), const std::vector<i64>& words, int blocks) {
  if (words.size() * sizeof(i64) != sizeof(Args) || blocks > kMostBlocks) std::abort();
  Args args;
  std::memcpy(&args, words.data(), sizeof args);
  std::vector<Block> shared(blocks);
  for (Block& block : shared) {
    pthread_barrier_init(&block.all, nullptr, kThreads);
    for (pthread_barrier_t& warp : block.warps) pthread_barrier_init(&warp, nullptr, kWarp);
  }
  std::vector<std::thread> threads;
  for (int lane = blocks * kThreads - 1; lane >= 0; --lane) {  // Last first, so that no result rests on start order.
    threads.emplace_back([&, lane] {
      this_lane = {lane % kThreads, lane / kThreads, blocks, 0, &shared[lane / kThreads]};
      kernel(args);
    });
  }
  for (std::thread& thread : threads) thread.join();
  for (Block& block : shared) {
    pthread_barrier_destroy(&block.all);
    for (pthread_barrier_t& warp : block.warps) pthread_barrier_destroy(&warp);
  }
}

int main() {
  for (;;) {
    std::string name(receive(), ' ');
    receive(name.data(), name.size());
    const int blocks = receive();
    std::vector<i64> words(receive());
    receive(words.data(), words.size() * sizeof(i64));
    std::vector<Region> regions(receive());
    for (Region& region : regions) {
      receive(&region, 3 * sizeof(i64));
      receive(region.copy = new char[region.size], region.size);
    }
    relocate(words.data(), words.size(), regions);
    for (const Region& region : regions) {
      if (region.holds_addresses) relocate(reinterpret_cast<i64*>(region.copy), region.size / sizeof(i64), regions);
    }
#define FP_DISPATCH(kernel, Args) \
  if (name == #kernel) launch<Args>(fusedpool::kernel, words, blocks);
    FP_EACH_KERNEL(FP_DISPATCH)
    for (const Region& region : regions) {
      std::fwrite(region.copy, region.size, 1, stdout);
      delete[] region.copy;
    }
    std::fflush(stdout);
  }
}
