// A ring as one thread uses it. At page size 1, prefills leave stretches of consecutive ids, whose loops vectorise.
#pragma once
#include "../pool.h"

namespace fusedpool {

constexpr int kStretch = 32;

template <class Id>
FP_FN bool is_stretch(const Id* ids) {
  if (u64(ids[kStretch - 1]) - ids[0] != kStretch - 1) return false;
  Id strays = 0;
  for (int k = 0; k < kStretch; ++k) strays |= ids[k] ^ (ids[0] + k);
  return !strays;
}

template <class Id>
FP_FN bool is_held_stretch(const Ring& ring, const Id* ids) {
  if (!ring.contains(ids[0]) || !ring.contains(ids[kStretch - 1]) || !is_stretch(ids)) return false;
  const i32 *status = ring.status + ids[0], held = ring.claim_by(kUnclaimed);
  i32 unheld = 0;
  for (int k = 0; k < kStretch; ++k) unheld |= status[k] ^ held;
  return !unheld;
}

// Replace the status of the `count` ids from ring position `start` with `updated(status)`.
template <class Updated>
FP_FN void update_status(const Ring ring, i64 start, i64 count, Updated updated) {
  for (i64 rank = 0; rank < count;) {
    const i32* ids = &ring.at(start + rank);
    const i64 run = lesser(lesser(count - rank, kStretch), ring.ids + ring.capacity - ids);
    if (run == kStretch && is_stretch(ids)) {
      i32* status = ring.status + ids[0];
      for (int k = 0; k < kStretch; ++k) status[k] = updated(status[k]);
    } else {
      for (i64 k = 0; k < run; ++k) ring.status[ids[k]] = updated(ring.status[ids[k]]);
    }
    rank += run;
  }
}

// Where the next id goes into a ring.
struct Cursor {
  i32 *next, *end;
  i64 passed;  // ids pushed, less `next`'s distance from the end

  static FP_FN Cursor at_tail(const Ring& ring) {
    const i64 room = ring.capacity ? ring.capacity - ring.wrapped(ring.counters->tail) : 0;
    return {ring.ids + ring.capacity - room, ring.ids + ring.capacity, room};
  }
  FP_FN i64 room() const { return end - next; }
  FP_FN i64 pushed() const { return passed - room(); }

  FP_FN void push(const Ring& ring, i64 page, i32 status) {
    if (FP_UNLIKELY(next == end)) next = ring.ids, passed += ring.capacity;
    *next++ = i32(page);
    ring.status[page] = status;
  }

  FP_FN void push_stretch(const Ring& ring, i32 first, i32 status) {
    i32* statuses = ring.status + first;
    for (int k = 0; k < kStretch; ++k) next[k] = first + k;
    for (int k = 0; k < kStretch; ++k) statuses[k] = status;
    next += kStretch;
  }
};

}  // namespace fusedpool
