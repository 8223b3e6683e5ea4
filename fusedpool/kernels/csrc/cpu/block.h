// The block vocabulary on the host, where a block is one thread and every collective folds away.
#pragma once

#define FP_SERIAL
#define FP_THREADS 1
#define FP_WARP 1
#define FP_FN inline __attribute__((always_inline))
#define FP_SHARED(Type, name) Type name
#define FP_ENTRY(name, call) inline void run_##name(const name##_args& args) { call; }

namespace fusedpool {
constexpr int thread_index() { return 0; }
constexpr int block_index() { return 0; }
constexpr int num_blocks() { return 1; }
FP_FN void barrier() {}
FP_FN i64 shuffle_up(i64 value, int) { return value; }
template <class T>
FP_FN void atomic_min(T* word, T value) { *word = value < *word ? value : *word; }
FP_FN void atomic_add(i64* word, i64 value) { *word += value; }
template <class T>
FP_FN T load_relaxed(const T* word) { return *word; }
template <class T>
FP_FN void store_relaxed(T* word, T value) { *word = value; }
}  // namespace fusedpool
