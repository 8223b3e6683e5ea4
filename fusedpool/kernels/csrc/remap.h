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
    });
    barrier();
  }
  if (args.call.runs(kWrite)) {
    input.each(share, [&](i64 index, i64 slot) FP_INLINE {
      const i64 page = pool.paging.floor(slot);
      const bool won = pool.main.won(page, index);
      if (won) pool.main.mark_held(page);
      pool.map_pages(won ? page : 0, won ? target(index) : 0);
    });
    if (is_leader()) pool.publish_fault(args.call.stamp);
  }
}
FP_KERNEL(remap, RemapArgs)

}  // namespace fusedpool
