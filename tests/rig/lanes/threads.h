// One real thread for each lane, and all blocks at once.
#pragma once
#include <pthread.h>

#include <cstdlib>
#include <thread>
#include <vector>

namespace fusedpool {

// Two barriers in turn. With one, ThreadSanitizer would take a lane that wakes late to be ordered after all that the
// others have done on their way to the next wait, and so miss most races on a busy machine.
struct Barrier {
  pthread_barrier_t turns[2];

  Barrier(int count) {
    for (pthread_barrier_t& turn : turns) pthread_barrier_init(&turn, nullptr, count);
  }
  ~Barrier() {
    for (pthread_barrier_t& turn : turns) pthread_barrier_destroy(&turn);
  }
};

struct Waiter {
  Barrier* barrier;
  int waits;

  void wait() { pthread_barrier_wait(&barrier->turns[waits++ % 2]); }
};

inline thread_local Lane own_lane;
inline thread_local Waiter own_block, own_warp;

inline Lane& this_lane() { return own_lane; }
inline void barrier() { own_block.wait(); }
inline void warp_barrier() { own_warp.wait(); }
inline void let_others_run() {}

inline bool run_grid(int blocks, u64, const std::function<void()>& kernel) {
  if (blocks > kMostResident) std::abort();
  const std::vector<int> block_sizes(blocks, FP_THREADS), warp_sizes(blocks * kWarpsPerBlock, FP_WARP);
  std::vector<Barrier> of_blocks(block_sizes.begin(), block_sizes.end()), of_warps(warp_sizes.begin(), warp_sizes.end());
  std::vector<std::thread> threads;
  for (int lane = blocks * FP_THREADS - 1; lane >= 0; --lane) {  // Last first, so that no result rests on start order.
    threads.emplace_back([&, lane] {
      const int block = lane / FP_THREADS;
      own_lane = {lane % FP_THREADS, block, blocks, block, 0};
      own_block = {&of_blocks[block], 0}, own_warp = {&of_warps[lane / FP_WARP], 0};
      kernel();
    });
  }
  for (std::thread& thread : threads) thread.join();
  return true;
}

}  // namespace fusedpool
