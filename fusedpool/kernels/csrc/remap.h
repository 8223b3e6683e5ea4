#pragma once
#include "arguments.h"

namespace fusedpool {

// Collective: point each thread's `page` (0 for none) at `peer`, or at nothing where that is 0.
FP_FN void map_pages(const Pool& pool, i64 page, i64 peer) {
  FP_SHARED(PerThread<i64>, pairs);
  pairs.of[thread_index()] = pack(page, peer);
  barrier();
  for (int item = thread_index() / kMapSpan; item < kThreads; item += kThreads / kMapSpan) {
    const i64 pair = pairs.of[item];
    if (low_half(pair)) pool.map_slots(low_half(pair), high_half(pair), thread_index() % kMapSpan, kMapSpan);
  }
  barrier();
}

// The first phase claims each page, so that its first occurrence wins. The second writes the mapping.
FP_FN void remap(const Call& call, Index slots, Index window_slots, i64 count) {
  const Pool pool = *call.pool;
  const Span share = block_share(count);
  const auto peer_at = [&](i64 index) FP_INLINE { return greater(pool.floor(window_slots[index]), 0); };
  if (call.runs(1)) {
    for (i64 index = share.begin + thread_index(); index < share.end; index += kThreads) {
      const i64 page = pool.floor(slots[index]);
      if (page <= 0) continue;
      if (!pool.pages.holds(page)) {
        pool.report(index, pool.pages.contains(page) ? kNotHeld : kOutOfRange, page);
      } else if (peer_at(index) && !pool.peers.holds(peer_at(index))) {
        pool.report(index, kBadPeer, page);
      } else {
        pool.pages.claim(page, index);
      }
    }
    barrier();
  }
  if (call.runs(2)) {
    for (i64 index = share.begin + thread_index(); index - thread_index() < share.end; index += kThreads) {
      const i64 page = index < share.end ? pool.floor(slots[index]) : 0;
      const bool won = pool.pages.won(page, index);
      if (won) pool.pages.set_held(page);
      map_pages(pool, won ? page : 0, won ? peer_at(index) : 0);
    }
    if (is_leader()) pool.publish_fault(call.stamp);
  }
}

}  // namespace fusedpool
