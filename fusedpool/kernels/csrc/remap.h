#pragma once
#include "reclaim.h"

namespace fusedpool {

struct RemapArgs {
  Call call;
  SlotRun run;
  Index window_slots;  // [run.count]
};

// For the host, at page size 1: claim, or write, leading stretches of consecutive int64 slots and window slots.
template <bool kWrites>
FP_FN i64 remap_stretches(const Pool& pool, const RemapArgs& args, i64 first, i64 most) {
  constexpr int kRun = 32;
  constexpr i64 kDense = sizeof(i64) | 1;
  if (args.run.slots.step != kDense || args.window_slots.step != kDense) return 0;
  i64 done = 0;
  for (; done + kRun <= most; done += kRun) {
    const i64* pages = pointer_to<const i64>(args.run.slots.address) + first + done;
    const i64* peers = pointer_to<const i64>(args.window_slots.address) + first + done;
    if (!pool.main.contains(pages[0]) || !pool.main.contains(pages[0] + kRun - 1)) break;
    i32* marks = pool.main.marks + pages[0];
    const i32 claim = pool.main.claim_by(first + done), held = pool.main.claim_by(kUnclaimed);
    if (!is_held_stretch<kRun>(pool.peer, peers)) break;
    if constexpr (kWrites) {
      i64 strays = 0;
      for (int k = 0; k < kRun; ++k) strays |= marks[k] ^ (claim + k);  // Item k has won just the page that it names.
      if (strays) break;
      i64* entries = pool.mapping + pages[0];
      const i64 peer = peers[0];
      for (int k = 0; k < kRun; ++k) marks[k] = held;
      for (int k = 0; k < kRun; ++k) entries[k] = peer + k;
    } else {
      if (!is_held_stretch<kRun>(pool.main, pages)) break;
      for (int k = 0; k < kRun; ++k) marks[k] = claim + k;
    }
  }
  return done;
}

// Point each page that the slots touch at the page of the matching window slot, or at nothing where that is page 0.
FP_FN void remap(const RemapArgs& args) {
  constexpr i64 kWrite = 2;
  const Pool pool = args.call.open();
  const FlatSlots input{args.run};
  const Span share = block_share(args.run.count);
  const auto target = [&](i64 index) FP_INLINE { return greater(pool.paging.floor(args.window_slots[index]), 0); };
  // The host does stretches at once, and passes over the slots that say the same as the one before.
  bool writing = false;
  const auto shortcut = [&](Index slots, i64 first, i64 most) FP_INLINE -> i64 {
    if (pool.paging.size == 1) {
      return writing ? remap_stretches<true>(pool, args, first, most) : remap_stretches<false>(pool, args, first, most);
    }
    if (first == 0) return 0;
    const i64 same_page = count_on_page(pool.paging, slots, first - 1, most + 1);
    return count_on_page(pool.paging, args.window_slots, first - 1, same_page) - 1;
  };
  if (args.call.runs(kClaim)) {
    input.each(share, [&](i64 index, i64 slot) FP_INLINE {
      const i64 page = pool.paging.floor(slot);
      if (page <= 0) return;
      if (!pool.main.holds(page)) {
        pool.report(index, pool.main.contains(page) ? kNotHeld : kOutOfRange, page);
      } else if (target(index) && !pool.peer.holds(target(index))) {
        pool.report(index, kBadPeer, page);
      } else {
        pool.main.claim(page, index);
      }
    }, shortcut);
    barrier();
  }
  if (args.call.runs(kWrite)) {
    writing = true;
    input.each(share, [&](i64 index, i64 slot) FP_INLINE {
      const i64 page = pool.paging.floor(slot);
      const bool won = pool.main.won(page, index);
      if (won) pool.main.mark_held(page);
      pool.map_pages(won ? page : 0, won ? target(index) : 0);
    }, shortcut);
    if (is_leader()) pool.publish_fault(args.call.stamp);
  }
}
FP_KERNEL(remap, RemapArgs)

}  // namespace fusedpool
