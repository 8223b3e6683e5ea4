// One real thread for each lane, and all blocks at once.
#pragma once
#include <pthread.h>

#include <cstdlib>
#include <thread>
#include <vector>

namespace fusedpool {

inline thread_local Lane own_lane;
inline pthread_barrier_t block_barriers[kMostResident], warp_barriers[kMostResident][kWarpsPerBlock];

inline Lane& this_lane() { return own_lane; }
inline void barrier() { pthread_barrier_wait(&block_barriers[own_lane.place]); }
inline void warp_barrier() { pthread_barrier_wait(&warp_barriers[own_lane.place][own_lane.thread / FP_WARP]); }
inline void let_others_run() {}

inline bool run_grid(int blocks, u64, const std::function<void()>& kernel) {
  if (blocks > kMostResident) std::abort();
  for (int block = 0; block < blocks; ++block) {
    pthread_barrier_init(&block_barriers[block], nullptr, FP_THREADS);
    for (pthread_barrier_t& warp : warp_barriers[block]) pthread_barrier_init(&warp, nullptr, FP_WARP);
  }
  std::vector<std::thread> threads;
  for (int lane = blocks * FP_THREADS - 1; lane >= 0; --lane) {  // Last first, so that no result rests on start order.
    threads.emplace_back([&, lane] {
      own_lane = {lane % FP_THREADS, lane / FP_THREADS, blocks, lane / FP_THREADS, 0};
      kernel();
    });
  }
  for (std::thread& thread : threads) thread.join();
  for (int block = 0; block < blocks; ++block) {
    pthread_barrier_destroy(&block_barriers[block]);
    for (pthread_barrier_t& warp : warp_barriers[block]) pthread_barrier_destroy(&warp);
  }
  return true;
}

}  // namespace fusedpool
