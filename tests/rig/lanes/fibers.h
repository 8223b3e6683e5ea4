// One fiber for each lane, all on the calling thread, in an order that a seed decides.
//
// As on a GPU, a few blocks are resident at once, and the next starts when one ends. Blocks start in a shuffled order.
// At each barrier, shuffle and atomic access, any lane that can run may be the next to.
#pragma once
#include <ucontext.h>

#include <algorithm>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

namespace fusedpool {

// Switching is by the compiler's own setjmp, since swapcontext makes a system call each time.
struct Context {
  void* words[5];
};

struct Fiber {
  Lane lane;
  Context home, paused;  // `home` is where it begins each block
};

using Waiting = std::vector<Fiber*>;

struct Resident {
  Fiber fibers[FP_THREADS];
  Waiting at_barrier, at_warp_barrier[kWarpsPerBlock];
  int unfinished;
};

inline Resident residents[kMostResident];
inline Fiber host, *running;
inline Waiting ready;
inline std::vector<int> unstarted;
inline std::minstd_rand dice;
inline const std::function<void()>* grid_kernel;

#define FP_SWITCHES __attribute__((noipa, no_sanitize("address", "undefined")))
FP_SWITCHES inline void jump_to(Context& context) { __builtin_longjmp(context.words, 1); }

// Go on with any lane that is ready, or with the host if none is.
FP_SWITCHES inline void pause_fiber() {
  if (__builtin_setjmp(running->paused.words)) return;
  running = &host;
  if (!ready.empty()) {
    std::swap(ready[u64(dice()) * ready.size() >> 31], ready.back());
    running = ready.back();
    ready.pop_back();
  }
  jump_to(running->paused);
}

inline void wait_for(Waiting& waiting, size_t count) {
  waiting.push_back(running);
  if (waiting.size() == count) {
    ready.insert(ready.end(), waiting.begin(), waiting.end());
    waiting.clear();
  }
  pause_fiber();
}

inline Lane& this_lane() { return running->lane; }
inline void barrier() { wait_for(residents[this_lane().place].at_barrier, FP_THREADS); }
inline void warp_barrier() { wait_for(residents[this_lane().place].at_warp_barrier[this_lane().thread / FP_WARP], FP_WARP); }

inline void let_others_run() {
  ready.push_back(running);
  pause_fiber();
}

inline void start_block(int place, int blocks) {
  if (unstarted.empty()) return;
  Resident& resident = residents[place];
  resident.unfinished = FP_THREADS;
  for (int thread = 0; thread < FP_THREADS; ++thread) {
    Fiber& fiber = resident.fibers[thread];
    fiber.lane = {thread, unstarted.back(), blocks, place, 0};
    fiber.paused = fiber.home;
    ready.push_back(&fiber);
  }
  unstarted.pop_back();
}

FP_SWITCHES inline void fiber_main() {
  if (!__builtin_setjmp(running->home.words)) jump_to(host.paused);
  (*grid_kernel)();
  const Lane lane = this_lane();
  static Fiber ended;  // takes the pause, so that this fiber's next block begins at `home`
  running = &ended;
  if (--residents[lane.place].unfinished == 0) start_block(lane.place, lane.blocks);
  pause_fiber();
}

FP_SWITCHES inline void create(Fiber& fiber) {
  constexpr size_t kStackBytes = 66'000;  // no power of two, or all stacks would compete for the same cache lines
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = new char[kStackBytes];
  context.uc_stack.ss_size = kStackBytes;
  makecontext(&context, fiber_main, 0);
  running = &fiber;
  if (!__builtin_setjmp(host.paused.words)) setcontext(&context);
}

// False if some lanes were left waiting at a barrier that others never reached.
inline bool run_grid(int blocks, u64 seed, const std::function<void()>& kernel) {
  grid_kernel = &kernel;
  dice.seed(seed);
  unstarted.resize(blocks);
  std::iota(unstarted.begin(), unstarted.end(), 0);
  std::shuffle(unstarted.begin(), unstarted.end(), dice);
  const int num_resident = dice() % 2 ? kMostResident : 1 + dice() % 2;
  for (int place = 0; place < num_resident; ++place) {
    for (Fiber& fiber : residents[place].fibers) {
      if (!fiber.home.words[1]) create(fiber);
    }
    start_block(place, blocks);
  }
  running = &host;
  pause_fiber();
  bool finished = true;
  for (Resident& resident : residents) {
    finished &= std::exchange(resident.unfinished, 0) == 0;
    resident.at_barrier.clear();
    for (Waiting& waiting : resident.at_warp_barrier) waiting.clear();
  }
  return finished;
}

}  // namespace fusedpool
