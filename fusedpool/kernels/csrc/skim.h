// The host's shortcuts: tight loops over ordinary items, which leave every other to the code that GPUs run too.
#pragma once
#include "pool.h"
#include "runs.h"

// How many ids are tried as one stretch: 8, 32 or 128, or 0 for none. The host extension makes it a tuned setting.
#ifndef FP_STRETCH
#define FP_STRETCH 32
#endif

namespace fusedpool {

// At page size 1, prefills leave long stretches of consecutive ids, whose loops vectorise. Is this one, all held?
template <int kStretch, class Id>
FP_FN bool is_held_stretch(const Side& side, const Id* ids) {
  if (!side.contains(ids[0]) || !side.contains(i64(ids[0]) + kStretch - 1)) return false;
  const i32 first = i32(ids[0]), held = side.claim_by(kUnclaimed);
  if (ids[kStretch - 1] != first + kStretch - 1) return false;
  const i32* marks = side.marks + first;
  Id strays = 0;
  i32 unheld = 0;
  for (int k = 0; k < kStretch; ++k) strays |= ids[k] ^ (ids[0] + k);
  for (int k = 0; k < kStretch; ++k) unheld |= marks[k] ^ held;
  return !strays && !unheld;
}

template <int kStretch>
FP_FN void push_stretch(const Side& side, i32* ring, i32 first, i32 mark) {
  i32* marks = side.marks + first;
  for (int k = 0; k < kStretch; ++k) ring[k] = first + k;
  for (int k = 0; k < kStretch; ++k) marks[k] = mark;
}

// Free the `kStretch` pages from `slot` on into these places in the rings, if they and their peers are stretches.
template <class R, bool kMapped, int kStretch, class Slot>
FP_FN bool free_stretch(const Pool& pool, const Side& main, const Side& peers, const Slot* slot, i32* ring,
                        i32* peer_ring, i32 mark) {
  if (!is_held_stretch<kStretch>(main, slot)) return false;
  const i32 page = i32(*slot);
  if constexpr (kMapped) {
    if (!is_held_stretch<kStretch>(peers, pool.mapping + page)) return false;
    push_stretch<kStretch>(peers, peer_ring, i32(pool.mapping[page]), i32(peers.kind));
    for (int k = 0; k < kStretch; ++k) pool.mapping[page + k] = 0;
  }
  if constexpr (R::kFreesPage) push_stretch<kStretch>(main, ring, page, mark);
  return true;
}

template <class Slot>
FP_FN i64 count_on_page_as(PageSize paging, const Slot* slots, i64 most) {
  const i64 count = lesser(most, paging.size), low = paging.floor(slots[0]) * paging.size;
  u64 signs = 0;
  for (i64 k = 0; k < count; ++k) signs |= (u64(slots[k]) - low) | (u64(low) + paging.size - 1 - slots[k]);
  return signs >> 63 ? 1 : count;
}

// How many slots from `first` on are sure to be on one page: a page's worth where they come in order, or else 1.
FP_FN i64 count_on_page(PageSize paging, Index slots, i64 first, i64 most) {
  if (most < 2 || slots[first] <= 0 || slots[first + 1] - 0ULL != slots[first] + 1ULL) return 1;
  if (slots.step == sizeof(i32)) return count_on_page_as(paging, pointer_to<const i32>(slots.address) + first, most);
  if (slots.step == (sizeof(i64) | 1)) return count_on_page_as(paging, pointer_to<const i64>(slots.address) + first, most);
  return 1;
}

// Free leading items of `slots[first:first + most]`, up to the first fault or the end of a ring, and return how many.
template <class R, class Slot, bool kMapped>
FP_FN i64 skim_as(const Pool& pool, Index slots, i64 first, i64 most, i64 start, i64 peer_start, i64& ranks) {
  const Side main = pool.main, peers = pool.peer;
  const PageSize paging = pool.paging;
  const i32 held = main.claim_by(kUnclaimed), claimed = main.claim_by(0), peer_held = peers.claim_by(kUnclaimed);
  const i32 after = R::kStrict ? i32(main.kind) : claimed;
  i32* const ring = &main.at(start + low_half(ranks));
  i32* const peer_ring = pool.has_peer() ? &peers.at(peer_start + high_half(ranks)) : nullptr;
  most = lesser(most, main.ring + main.capacity - ring);
  if (peer_ring) most = lesser(most, peers.ring + peers.capacity - peer_ring);
  const i64 step = slots.step & ~1LL;
  i64 done = 0, freed = 0, peers_freed = 0;
  const i64 stretch = paging.size == 1 && step == sizeof(Slot) ? FP_STRETCH : 0;
  for (; done < most; ++done) {
    const Slot* slot = pointer_to<const Slot>(slots.address + (first + done) * step);
    if (stretch && (done & (stretch - 1)) == 0 && done + stretch <= most) {
      i32 *const to = ring + freed, *const peers_to = peer_ring + peers_freed;
      if (stretch == 32  ? free_stretch<R, kMapped, 32>(pool, main, peers, slot, to, peers_to, after)
          : stretch == 8 ? free_stretch<R, kMapped, 8>(pool, main, peers, slot, to, peers_to, after)
                         : free_stretch<R, kMapped, 128>(pool, main, peers, slot, to, peers_to, after)) {
        if constexpr (kMapped) peers_freed += stretch;
        if constexpr (R::kFreesPage) freed += stretch;
        done += stretch - 1;
        continue;
      }
    }
    const i64 page = paging.floor(*slot);
    if (FP_UNLIKELY(!main.contains(page))) break;
    if (main.marks[page] != held) {
      if (!R::kStrict && main.marks[page] == claimed) continue;
      break;
    }
    if constexpr (kMapped) {
      if (const i64 peer = pool.peer_of(page)) {
        if (FP_UNLIKELY(!peers.contains(peer) || peers.marks[peer] != peer_held)) break;
        peer_ring[peers_freed++] = i32(peer);
        peers.marks[peer] = i32(peers.kind);
        pool.map_slots(page, 0, 0, 1);
      } else if (R::kStrict && !R::kFreesPage) {
        break;
      }
    }
    if constexpr (R::kFreesPage) {
      ring[freed++] = i32(page);
      main.marks[page] = after;
    }
    if (!R::kStrict && paging.size > 1) done += count_on_page(paging, slots, first + done, most - done) - 1;
  }
  ranks += pack(freed, peers_freed);
  return done;
}

template <class R>
FP_FN i64 skim(const Pool& pool, Index slots, i64 first, i64 most, i64 start, i64 peer_start, i64& ranks) {
  if (pool.shares_ring()) return 0;
  const auto run = [&](auto slot) FP_INLINE {
    using Slot = decltype(slot);
    return pool.mapping ? skim_as<R, Slot, true>(pool, slots, first, most, start, peer_start, ranks)
                        : skim_as<R, Slot, false>(pool, slots, first, most, start, peer_start, ranks);
  };
  return slots.step & 1 ? run(i64()) : run(i32());
}

// Give `mark` to the `count` ids from ring position `start`.
FP_FN void set_marks(const Side& side, i64 start, i64 count, i32 mark) {
  constexpr int kRun = 32;
  for (i64 rank = 0; rank < count;) {
    const i32* ids = &side.at(start + rank);
    const i64 run = lesser(lesser(count - rank, kRun), side.ring + side.capacity - ids);
    const i32 first = ids[0];
    i32 strays = run != kRun;
    for (int k = 0; run == kRun && k < kRun; ++k) strays |= ids[k] ^ (first + k);
    if (strays) {
      for (i64 k = 0; k < run; ++k) side.marks[ids[k]] = mark;
    } else {
      i32* marks = side.marks + first;
      for (int k = 0; k < kRun; ++k) marks[k] = mark;
    }
    rank += run;
  }
}

// Mark free those of the `count` ids from ring position `start` that are still claimed: in a shared ring, not all are.
FP_FN void free_claimed(const Side& side, i64 start, i64 count, bool shared) {
  if (!shared) return set_marks(side, start, count, i32(side.kind));
  for (i64 rank = 0; rank < count; ++rank) {
    const i64 page = side.at(start + rank);
    if (side.marks[page] >> kKindShift) side.mark_free(page);
  }
}

}  // namespace fusedpool
