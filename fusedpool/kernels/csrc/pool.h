// A pool's state as kernels see it. kernels/layout.py has the same structures, and says what each word holds.
#pragma once
#include "block.h"

namespace fusedpool {

constexpr int kKindShift = 28;
constexpr i32 kUnclaimed = (1 << kKindShift) - 1;
constexpr int kOperationBits = 6;
constexpr int kMaxBlocks = 512;
constexpr int kMapSpan = kThreads < 4 ? 1 : 4;  // threads that share a page's mapping entries: one 32-byte sector
constexpr i64 kNoFault = 0x7fffffffffffffff;

enum Fault : i64 { kDoubleFree = 1, kOutOfRange, kNotHeld, kExhausted, kBadPeer, kBadCopy };

enum Kind : i64 { kFull = 1, kWindow, kState, kDonated };

struct Counters {
  i64 head, tail;
};

struct Control {
  Counters counters[2];
  i64 fault_stamp, fault_kind, fault_page;
  i64 pending_low, pending_high;
  i64 start, peer_start, granted;
  i64 block_counts[kMaxBlocks];
};

struct Alarm {
  i64 first_stamp, page, last_stamp;
};

struct Ring {
  i32* ids;     // [capacity]
  i32* status;  // [capacity + 1]
  Counters* counters;
  i64 capacity, kind;

  FP_FN bool contains(i64 page) const { return u64(page) - 1 < u64(capacity); }
  FP_FN bool holds(i64 page) const { return contains(page) && is_held(load_relaxed(status + page)); }
  FP_FN bool is_held(i32 found) const { return found >> kKindShift == kind; }
  // With no branch: an id outside the ring gets the status of id 0, which is never held.
  FP_FN i32 status_of(i64 page) const { return load_relaxed(status + (contains(page) ? page : 0)); }
  FP_FN i32 claim_by(i64 index) const { return i32(kind << kKindShift | index); }
  // The lowest index wins, so every rank builds the same ring.
  FP_FN void claim(i64 page, i64 index) const { atomic_min(status + page, claim_by(index)); }
  FP_FN bool won(i64 page, i64 index) const { return contains(page) && load_relaxed(status + page) == claim_by(index); }
  FP_FN void set_held(i64 page) const { store_relaxed(status + page, claim_by(kUnclaimed)); }
  FP_FN void set_free(i64 page) const { store_relaxed(status + page, i32(kind)); }
  FP_FN i64 num_free() const { return counters->tail - counters->head; }
  // `position` is below twice the capacity, which spares a division per page.
  FP_FN i32& at(i64 position) const { return ids[position >= capacity ? position - capacity : position]; }
  FP_FN i64 wrapped(i64 counter) const { return capacity ? counter % capacity : 0; }
};

struct Pool {
  i64 page_size, page_shift;
  Control* control;
  i64* mapping;
  i64* memory;
  i64 block_words, clears_all;
  Ring pages, peers;
  Alarm* alarms;

  FP_FN i64 floor(i64 tokens) const { return page_shift >= 0 ? tokens >> page_shift : tokens / page_size; }
  FP_FN i64 ceil(i64 tokens) const { return floor(tokens + page_size - 1); }
  FP_FN bool has_peers() const { return peers.capacity != 0; }
  FP_FN bool shares_ring() const { return pages.ids == peers.ids; }
  // A page's first slot speaks for it: where that maps to nothing, so does the rest.
  FP_FN i64 peer_of(i64 page) const { return greater(floor(mapping[page * page_size]), 0); }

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

  // Point every `stride`th slot of `page`, from `first` on, at `peer`'s, or at nothing where that is 0.
  FP_FN void map_slots(i64 page, i64 peer, int first, int stride) const {
    const i64 size = page_size;
    i64* slots = mapping + page * size;
    if (size == 1) {
      if (first == 0) store_relaxed(slots, peer);
    } else if (peer) {
      for (i64 offset = first; offset < size; offset += stride) slots[offset] = peer * size + offset;
    } else {
      for (i64 offset = first; offset < size; offset += stride) store_relaxed(slots + offset, i64(0));
    }
  }
};

}  // namespace fusedpool
