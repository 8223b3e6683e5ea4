// The block vocabulary on the host with a GPU's parallelism: every lane of every block runs the GPU's own code.
// Lanes are real threads where ThreadSanitizer is to watch them, and otherwise fibers, which are far faster.
#pragma once
#include <functional>

#define FP_FN inline
#define FP_ENTRY(name, call) inline void run_##name(const name##_args& args) { call; }
#define FP_SHARED(Type, name)                          \
  static Type name##_at[fusedpool::kMostResident]; \
  Type& name = name##_at[fusedpool::this_lane().place]

namespace fusedpool {

constexpr int kMostResident = 8;  // blocks that run at once
constexpr int kWarpsPerBlock = FP_THREADS / FP_WARP;

struct Lane {
  int thread, block, blocks;
  int place;  // its block's, among the resident ones
  int shuffles;
};

}  // namespace fusedpool

// Each supplies `this_lane`, `barrier`, `warp_barrier`, `let_others_run` and `run_grid`.
#ifdef __SANITIZE_THREAD__
#include "threads.h"
#else
#include "fibers.h"
#endif

namespace fusedpool {

inline int thread_index() { return this_lane().thread; }
inline int block_index() { return this_lane().block; }
inline int num_blocks() { return this_lane().blocks; }

inline i64 shuffle_up(i64 value, int delta) {
  static i64 exchanges[kMostResident][2][FP_THREADS];  // Two in turn, so that one barrier a shuffle is enough.
  Lane& lane = this_lane();
  i64* exchange = exchanges[lane.place][lane.shuffles++ % 2];
  exchange[lane.thread] = value;
  warp_barrier();
  return lane.thread % FP_WARP >= delta ? exchange[lane.thread - delta] : value;
}

// Relaxed, like a GPU's: they order nothing.
template <class T>
T load_relaxed(const T* word) {
  let_others_run();
  return __atomic_load_n(word, __ATOMIC_RELAXED);
}

template <class T>
void store_relaxed(T* word, T value) {
  let_others_run();
  __atomic_store_n(word, value, __ATOMIC_RELAXED);
}

inline void atomic_add(i64* word, i64 value) { __atomic_fetch_add(word, value, __ATOMIC_RELAXED); }

template <class T>
void atomic_min(T* word, T value) {
  T seen = load_relaxed(word);
  while (value < seen && !__atomic_compare_exchange_n(word, &seen, value, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
  }
}

}  // namespace fusedpool
