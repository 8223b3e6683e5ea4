// The block vocabulary on real threads, one per lane, so that the sanitizers can watch the GPU's code run.
#pragma once
#include <pthread.h>

#define FP_FN inline
#define FP_SHARED(Type, name)                            \
  static Type name##_of_block[fusedpool::kMostBlocks]; \
  Type& name = name##_of_block[fusedpool::block_index()]

namespace fusedpool {

constexpr int kMostBlocks = 4;

struct Block {
  pthread_barrier_t all, warps[FP_THREADS / FP_WARP];
  i64 exchange[2][FP_THREADS];
};

struct Lane {
  int thread, block, blocks, shuffles;
  Block* shared;
};
inline thread_local Lane this_lane;

inline int thread_index() { return this_lane.thread; }
inline int block_index() { return this_lane.block; }
inline int num_blocks() { return this_lane.blocks; }
inline void barrier() { pthread_barrier_wait(&this_lane.shared->all); }

inline i64 shuffle_up(i64 value, int delta) {
  const int thread = this_lane.thread;
  i64* exchange = this_lane.shared->exchange[this_lane.shuffles++ % 2];
  exchange[thread] = value;
  pthread_barrier_wait(&this_lane.shared->warps[thread / FP_WARP]);
  return thread % FP_WARP >= delta ? exchange[thread - delta] : value;
}

// Relaxed, like a GPU's: they order nothing.
template <class T>
T load_relaxed(const T* word) { return __atomic_load_n(word, __ATOMIC_RELAXED); }
template <class T>
void store_relaxed(T* word, T value) { __atomic_store_n(word, value, __ATOMIC_RELAXED); }
inline void atomic_add(i64* word, i64 value) { __atomic_fetch_add(word, value, __ATOMIC_RELAXED); }
template <class T>
void atomic_min(T* word, T value) {
  T seen = load_relaxed(word);
  while (value < seen && !__atomic_compare_exchange_n(word, &seen, value, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
  }
}

}  // namespace fusedpool
