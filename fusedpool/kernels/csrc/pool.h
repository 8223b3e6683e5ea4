// A pool's state as kernels see it. kernels/layout.py describes every word, and must agree with this file.
#pragma once
#include "block.h"

namespace fusedpool {

constexpr int kKindShift = 28;
constexpr i32 kUnclaimed = (1 << kKindShift) - 1;
constexpr int kOperationBits = 5;
constexpr int kMaxBlocks = 512;
constexpr i64 kNoFault = 0x7fffffffffffffff;
constexpr i64 kWhole = 0;  // The phase in which one block does all of an operation.

enum Fault : i64 { kDoubleFree = 1, kOutOfRange, kNotHeld, kExhausted, kBadPeer, kBadCopy };

enum Kind : i64 { kFull = 1, kWindow, kState, kDonated };

struct Counters {
  i64 head, tail;  // ids ever taken, and ever put in
};

struct Control {
  Counters counters[2];
  i64 fault_stamp, fault_kind, fault_page;
  i64 pending_low, pending_high;
  i64 start, peer_start, granted;  // what one launch of a spread operation leaves for the next
  i64 block_counts[kMaxBlocks];
};

struct Alarm {
  i64 first_stamp, page, last_stamp;
};

struct Side {
  i32* ring;   // [capacity]
  i32* marks;  // [capacity + 1]
  Counters* counters;
  i64 capacity;
  i64 kind;

  FP_FN bool contains(i64 page) const { return u64(page) - 1 < u64(capacity); }
  FP_FN bool holds(i64 page) const { return contains(page) && load_relaxed(marks + page) >> kKindShift == kind; }
  FP_FN i32 claim_by(i64 index) const { return i32(kind << kKindShift | index); }
  // The lowest index wins, so every rank builds the same ring.
  FP_FN void claim(i64 page, i64 index) const { atomic_min(marks + page, claim_by(index)); }
  FP_FN bool won(i64 page, i64 index) const {
    return contains(page) && load_relaxed(marks + page) == claim_by(index);
  }
  FP_FN void mark_held(i64 page) const { store_relaxed(marks + page, claim_by(kUnclaimed)); }
  FP_FN void mark_free(i64 page) const { store_relaxed(marks + page, i32(kind)); }
  FP_FN i64 num_free() const { return counters->tail - counters->head; }
  // `position` is below twice the capacity, which spares a division per page.
  FP_FN i32& at(i64 position) const { return ring[position >= capacity ? position - capacity : position]; }
  FP_FN i64 wrapped(i64 counter) const { return capacity ? counter % capacity : 0; }
};

struct PageSize {
  i64 size;
  i64 shift;  // log2(size), or -1 where the size is no power of two

  FP_FN i64 floor(i64 tokens) const { return shift >= 0 ? tokens >> shift : tokens / size; }
  FP_FN i64 ceil(i64 tokens) const { return floor(tokens + size - 1); }
};

struct Pool {
  PageSize paging;
  Control* control;
  i64* mapping;  // null without a window side
  i64* memory;   // null unless several kinds share one buffer
  i64 block_words;
  Side main, peer;  // `peer.capacity` is 0 where an operation serves one side only
  Alarm* alarms;    // by kind of fault, in the host's memory

  FP_FN bool has_peer() const { return peer.capacity != 0; }
  FP_FN bool shares_ring() const { return main.ring == peer.ring; }
  // A page's first slot speaks for it: where that maps to nothing, so does the rest.
  FP_FN i64 peer_of(i64 page) const { return greater(paging.floor(mapping[page * paging.size]), 0); }

  // Both words lead with the item's index, so both minima come from the same, first, item.
  FP_FN void report(i64 index, Fault kind, i64 page) const {
    const i64 key = index << 35 | i64(kind) << 32;
    atomic_min(&control->pending_low, key | low_half(page));
    atomic_min(&control->pending_high, key | high_half(page));
  }

  // For the leader, once all reports are in: record this call's first fault, unless the host has yet to read one.
  FP_FN void publish_fault(i64 stamp) const {
    const i64 low = load_relaxed(&control->pending_low);
    if (low == kNoFault) return;
    const i64 kind = high_half(low) & 7, page = pack(low_half(low), low_half(load_relaxed(&control->pending_high)));
    if (control->fault_stamp >> kOperationBits != stamp >> kOperationBits) {
      control->fault_stamp = stamp;
      control->fault_kind = kind;
      control->fault_page = page;
    }
    Alarm& alarm = alarms[kind];
    if (!load_relaxed(&alarm.first_stamp)) {
      alarm.first_stamp = stamp;
      alarm.page = page;
    }
    alarm.last_stamp = stamp;
    control->pending_low = control->pending_high = kNoFault;
  }

  // Collective: point each thread's `page` (0 for none) at `peer_page`, or at nothing where that is 0.
  FP_FN void map_pages(i64 page, i64 peer_page) const {
    if (kSerial || paging.size < 8) {
      if (page) map_slots(page, peer_page, 0, 1);
      return;
    }
    // A warp per page, so that its stores coalesce.
    FP_SHARED(PerThread<i64>, pairs);
    pairs.of[thread_index()] = pack(page, peer_page);
    barrier();
    for (int item = thread_index() / kWarp; item < kThreads; item += kThreads / kWarp) {
      const i64 pair = pairs.of[item];
      if (low_half(pair)) map_slots(low_half(pair), high_half(pair), thread_index() % kWarp, kWarp);
    }
    barrier();
  }

  FP_FN void map_slots(i64 page, i64 peer_page, int first, int step) const {
    const i64 size = paging.size;
    i64* slots = mapping + page * size;
    if (size == 1) {
      if (first == 0) *slots = peer_page;
    } else if (peer_page) {
      for (i64 offset = first; offset < size; offset += step) slots[offset] = peer_page * size + offset;
    } else {
      for (i64 offset = first; offset < size; offset += step) slots[offset] = 0;
    }
  }
};

// The first arguments of every kernel that changes a pool.
struct Call {
  i64 phase;  // kWhole, or which launch of a spread operation this is
  i64 pool;   // the address of a Pool
  i64 stamp;  // the host's read epoch and the operation, for the fault record

  FP_FN Pool open() const { return *pointer_to<const Pool>(pool); }
  FP_FN bool runs(i64 step) const { return phase == kWhole || phase == step; }
};

}  // namespace fusedpool
