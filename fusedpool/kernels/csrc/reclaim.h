// What every free shares: put the pages that a list of slots names into the ring, once each and in input order.
//
// kClaim writes each item's index into its page's status, where the lowest wins. kCount counts each block's winners.
// kScatter ranks them and appends them. Winning a page also wins its mapping entries, so no two threads share those.
// A phase that is launched twice in a row does no more than once, which is how an interrupted call is finished.
#pragma once
#include "runs.h"

#ifdef FP_SERIAL
#include "cpu/reclaim.h"
#else
namespace fusedpool {

enum ReclaimPhase : i64 { kClaim = 1, kCount, kScatter };

template <int kRule>
FP_FN void claim_page(const Pool& pool, i64 index, i64 page) {
  if (FP_UNLIKELY(!pool.pages.holds(page))) {
    if (page > pool.pages.capacity) {
      pool.report(index, kOutOfRange, page);
    } else if (page > 0 && kRule != kPeerOnly) {
      pool.report(index, kDoubleFree, page);
    }
    return;
  }
  pool.pages.claim(page, index);
  if (pool.has_peers()) {
    const i64 peer = pool.peer_of(page);
    if (pool.peers.holds(peer)) pool.peers.claim(peer, index);
  }
}

// What an item won: each id is 0 where it won nothing.
struct Winnings {
  i64 page, peer;
  bool mapped;
};

template <int kRule>
FP_FN Winnings judge(const Pool& pool, i64 index, i64 page, bool reports) {
  if (!pool.pages.won(page, index)) {
    if ((kRule & kStrict) && reports && pool.pages.contains(page)) pool.report(index, kDoubleFree, page);
    return {0, 0, false};
  }
  const i64 peer = pool.mapping ? pool.peer_of(page) : 0;
  if (!pool.has_peers()) return {page, 0, peer != 0};
  if (pool.peers.won(peer, index)) return {page, peer, true};
  if (reports && peer) pool.report(index, kBadPeer, page);
  if (reports && !peer && kRule == kStrict) pool.report(index, kDoubleFree, page);
  return {page, 0, peer != 0};
}

template <int kRule>
FP_FN i64 count_of(Winnings won) { return pack((kRule & kFreesPage) && won.page, won.peer != 0); }

// Free the `num_items` slots of `input`, as the host counted them.
template <int kRule, class Input>
FP_FN void reclaim(const Call& call, const Pool& pool, const Input& input, i64 num_items) {
  Control& control = *pool.control;
  const Span share = block_share(num_items);

  i64 tail = 0, peer_tail = 0;
  if (call.runs(kClaim)) {
    tail = pool.pages.counters->tail;
    peer_tail = pool.has_peers() ? pool.peers.counters->tail : 0;
    const i64 total = input.each(share, [&](i64 index, i64 slot) FP_INLINE {
      claim_page<kRule>(pool, index, pool.floor(slot));
    });
    if (is_leader() && total != num_items) pool.report(0, kBadCopy, 0);
    if (call.phase == kClaim) {
      if (is_leader()) {
        control.start = tail;
        control.peer_start = peer_tail;
      }
      return;
    }
    barrier();
  }

  if (call.phase == kCount) {
    i64 count = 0;
    input.each(share, [&](i64 index, i64 slot) FP_INLINE {
      count += count_of<kRule>(judge<kRule>(pool, index, pool.floor(slot), true));
    });
    count = block_sum(count);
    if (thread_index() == 0) control.block_counts[block_index()] = count;
    return;
  }

  i64 ranks = 0, all_blocks = 0;
  if (call.phase == kScatter) {
    tail = control.start;
    peer_tail = control.peer_start;
    for (int block = thread_index(); block < num_blocks(); block += kThreads) {
      all_blocks += control.block_counts[block];
      if (block < block_index()) ranks += control.block_counts[block];
    }
    ranks = block_sum(ranks);
    all_blocks = block_sum(all_blocks);
  }
  const i64 start = pool.pages.wrapped(tail), peer_start = pool.peers.wrapped(peer_tail);
  const bool shared = pool.shares_ring();
  input.each(share, [&](i64 index, i64 slot) FP_INLINE {
    const Winnings won = judge<kRule>(pool, index, pool.floor(slot), call.phase == kWhole);
    const Scan scan = block_scan(count_of<kRule>(won));
    i64 rank = low_half(ranks + scan.before), peer_rank = high_half(ranks + scan.before);
    ranks += scan.total;
    if (shared) {  // In one ring, each peer follows its page.
      rank += peer_rank;
      peer_rank = rank + (kRule & kFreesPage);
    }
    if (won.page && (kRule & kFreesPage)) {
      pool.pages.at(start + rank) = i32(won.page);
      pool.pages.set_free(won.page);
    } else if (won.page) {
      pool.pages.set_held(won.page);
    }
    if (won.peer) {
      pool.peers.at(peer_start + peer_rank) = i32(won.peer);
      pool.peers.set_free(won.peer);
    }
    if (pool.mapping) pool.map_pages(won.mapped ? won.page : 0, 0);
  });
  barrier();
  if (is_leader()) {
    const i64 freed = call.phase == kWhole ? ranks : all_blocks;
    pool.pages.counters->tail = tail + low_half(freed);
    if (pool.has_peers()) pool.peers.counters->tail = peer_tail + high_half(freed) + shared * low_half(freed);
    pool.publish_fault(call.stamp);
  }
}

}  // namespace fusedpool
#endif
