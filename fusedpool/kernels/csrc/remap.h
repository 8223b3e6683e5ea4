#pragma once
#include "reclaim.h"

namespace fusedpool {

struct RemapArgs {
  Call call;
  SlotRun run;
  Index window_slots;  // [run.count]
};

// Point each page that the slots touch at the page of the matching window slot, or at nothing where that is page 0.
FP_FN void remap(const RemapArgs& args) {
  constexpr i64 kWrite = 2;
  const Pool pool = args.call.open();
  const FlatSlots input{args.run};
  const Span share = block_share(args.run.count);
  const auto target = [&](i64 index) FP_INLINE { return greater(pool.paging.floor(args.window_slots[index]), 0); };
  // The host passes over the slots that say the same as the one before.
  const auto repeats = [&](Index slots, i64 first, i64 most) FP_INLINE -> i64 {
    if (first == 0 || pool.paging.size == 1) return 0;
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
    }, repeats);
    barrier();
  }
  if (args.call.runs(kWrite)) {
    input.each(share, [&](i64 index, i64 slot) FP_INLINE {
      const i64 page = pool.paging.floor(slot);
      const bool won = pool.main.won(page, index);
      if (won) pool.main.mark_held(page);
      pool.map_pages(won ? page : 0, won ? target(index) : 0);
    }, repeats);
    if (is_leader()) pool.publish_fault(args.call.stamp);
  }
}
FP_KERNEL(remap, RemapArgs)

}  // namespace fusedpool
