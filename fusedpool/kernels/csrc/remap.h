#pragma once
#include "runs.h"

namespace fusedpool {

// The first phase claims each page, so that its first occurrence wins. The second writes the mapping.
FP_FN void remap(const Call& call, Index slots, Index window_slots, i64 count) {
  const Pool pool = *call.pool;
  const FlatSlots input{{slots, count}};
  const auto peer_at = [&](i64 index) FP_INLINE { return greater(pool.floor(window_slots[index]), 0); };
  if (call.runs(1)) {
    input.each(block_share(count), [&](i64 index, i64 slot) FP_INLINE {
      const i64 page = pool.floor(slot);
      if (page <= 0) return;
      if (!pool.pages.holds(page)) {
        pool.report(index, pool.pages.contains(page) ? kNotHeld : kOutOfRange, page);
      } else if (peer_at(index) && !pool.peers.holds(peer_at(index))) {
        pool.report(index, kBadPeer, page);
      } else {
        pool.pages.claim(page, index);
      }
    });
    barrier();
  }
  if (call.runs(2)) {
    input.each(block_share(count), [&](i64 index, i64 slot) FP_INLINE {
      const i64 page = pool.floor(slot);
      const bool won = pool.pages.won(page, index);
      if (won) pool.pages.set_held(page);
      pool.map_pages(won ? page : 0, won ? peer_at(index) : 0);
    });
    if (is_leader()) pool.publish_fault(call.stamp);
  }
}

}  // namespace fusedpool
