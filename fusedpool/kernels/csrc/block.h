// The block vocabulary: all that a kernel may know of the machine it runs on.
//
// FP_THREADS (block size) and FP_WARP (32 or 64) come from the compiler's command line. Off a GPU, FP_BLOCK_HEADER
// supplies the primitives instead: cpu/block.h makes a block one thread, and tests run the GPU's code on real threads.
//
// There are no standard headers here, since NVRTC and hipRTC have none.
#pragma once

namespace fusedpool {
using i32 = int;
using i64 = long long;
using u64 = unsigned long long;
}  // namespace fusedpool

#ifdef FP_BLOCK_HEADER
#include FP_BLOCK_HEADER
#else
#define FP_FN __device__ inline __attribute__((always_inline))
#define FP_SHARED(Type, name) __shared__ Type name
// The 1 says that one resident block is enough. Without it, ptxas spills to gain occupancy that these grids cannot use.
#define FP_ENTRY(name, call) \
  extern "C" __global__ void __launch_bounds__(FP_THREADS, 1) fusedpool_##name(const name##_args args) { call; }

namespace fusedpool {
FP_FN int thread_index() { return threadIdx.x; }
FP_FN int block_index() { return blockIdx.x; }
FP_FN int num_blocks() { return gridDim.x; }
FP_FN void barrier() { __syncthreads(); }
#if defined(__HIP__) || defined(__HIPCC__)
FP_FN i64 shuffle_up(i64 value, int delta) { return __shfl_up(value, delta, FP_WARP); }
#else
FP_FN i64 shuffle_up(i64 value, int delta) { return __shfl_up_sync(0xffffffffu, value, delta); }
#endif
FP_FN void atomic_min(i32* word, i32 value) { atomicMin(word, value); }
// Unsigned, because older HIP has no signed 64-bit minimum. No caller passes a negative value.
FP_FN void atomic_min(i64* word, i64 value) { atomicMin(reinterpret_cast<u64*>(word), u64(value)); }
FP_FN void atomic_add(i64* word, i64 value) { atomicAdd(reinterpret_cast<u64*>(word), u64(value)); }
template <class T>
FP_FN T load_relaxed(const T* word) { return *const_cast<const volatile T*>(word); }
template <class T>
FP_FN void store_relaxed(T* word, T value) { *const_cast<volatile T*>(word) = value; }
}  // namespace fusedpool
#endif

#define FP_INLINE __attribute__((always_inline))
#define FP_UNLIKELY(condition) __builtin_expect(!!(condition), 0)

namespace fusedpool {

constexpr int kThreads = FP_THREADS;
constexpr int kWarp = FP_WARP;
static_assert(kThreads % kWarp == 0, "a block is a whole number of warps");

template <class T>
struct PerThread {
  T of[kThreads];
};

FP_FN i64 lesser(i64 a, i64 b) { return a < b ? a : b; }
FP_FN i64 greater(i64 a, i64 b) { return a > b ? a : b; }
FP_FN bool is_leader() { return block_index() == 0 && thread_index() == 0; }

template <class T>
FP_FN T* pointer_to(i64 address) { return reinterpret_cast<T*>(address); }

struct Scan {
  i64 before;  // the sum over the block's earlier threads
  i64 total;
};

// Collective: every thread of the block must call it. It is also a barrier.
FP_FN Scan block_scan(i64 value) {
  struct WarpSums {
    i64 of[kThreads / kWarp];
  };
  FP_SHARED(WarpSums, sums);
  const int lane = thread_index() % kWarp, warp = thread_index() / kWarp;
  i64 inclusive = value;
  for (int delta = 1; delta < kWarp; delta *= 2) {
    const i64 earlier = shuffle_up(inclusive, delta);
    if (lane >= delta) inclusive += earlier;
  }
  if (lane == kWarp - 1) sums.of[warp] = inclusive;
  barrier();
  Scan scan{inclusive - value, 0};
  for (int other = 0; other < kThreads / kWarp; ++other) {
    if (other < warp) scan.before += sums.of[other];
    scan.total += sums.of[other];
  }
  barrier();  // The next scan reuses `sums`.
  return scan;
}

FP_FN i64 block_sum(i64 value) { return block_scan(value).total; }

// Two counts below 2^31 in one word, so that one scan serves both.
FP_FN i64 pack(i64 low, i64 high) { return low | high << 32; }
FP_FN i64 low_half(i64 packed) { return packed & 0xffffffff; }
FP_FN i64 high_half(i64 packed) { return packed >> 32; }

struct Span {
  i64 begin, end;
};

// This block's share of `count` items. Shares are consecutive, so block order is input order.
FP_FN Span block_share(i64 count) {
  const i64 each = (count + num_blocks() - 1) / num_blocks();
  return {lesser(block_index() * each, count), lesser((block_index() + 1) * each, count)};
}

// A wide tile has several items on each thread, whose loads travel together.
constexpr int kWideDepth = 4;

// The items that a block takes at once. A thread's `kDepth` are consecutive, so thread order is input order.
template <int kItems>
struct Tile {
  static constexpr int kDepth = kItems;
  i64 first, end;

  FP_FN i64 index(int k) const { return first + thread_index() * kDepth + k; }
  FP_FN bool live(int k) const { return index(k) < end; }
  // An item that exists, so that a load needs no branch. Branches would make each load wait for the one before.
  FP_FN i64 nearest(int k) const { return lesser(index(k), end - 1); }

  // Unrolled, so that an array of `kDepth` stays in registers.
  template <int k = 0, class Visit>
  static FP_FN void each(Visit visit) {
    visit(k);
    if constexpr (k + 1 < kDepth) each<k + 1>(visit);
  }
};

// Visit `span` in wide tiles, but for what fits in a narrow one.
template <class Visit>
FP_FN void each_tile(Span span, Visit visit) {
  i64 first = span.begin;
  for (; span.end - first > kThreads; first += kWideDepth * kThreads) visit(Tile<kWideDepth>{first, span.end});
  if (first < span.end) visit(Tile<1>{first, span.end});
}

}  // namespace fusedpool
