// What every free shares: put the pages that a list of slots names into the ring, once each and in input order.
//
// kClaim writes each item's index into its page's mark, where the lowest wins. kCount counts each block's winners.
// kScatter ranks them and appends them. Winning a page also wins its mapping entries, so no two threads share those.
#pragma once
#include "pool.h"
#include "runs.h"
#include "skim.h"

namespace fusedpool {

enum ReclaimPhase : i64 { kClaim = 1, kCount, kScatter };

template <bool kFreesPage_, bool kStrict_>
struct Rule {
  static constexpr bool kFreesPage = kFreesPage_;  // false: only the page's window peer is freed
  static constexpr bool kStrict = kStrict_;        // true: a page named twice is a fault
};

// `count` slots, one per page.
struct SlotRun {
  Index slots;
  i64 count;
};

struct NoSkim {
  FP_FN i64 operator()(Index, i64, i64) const { return 0; }
};

// The two kinds of input. `each(share, visit, skim)` is collective: it calls `visit(index, slot)` on every thread,
// with slot 0 where a thread has no item, and returns how many items the input holds. A serial block first offers
// items to `skim(slots, first, most)`, which returns how many it has dealt with.
struct FlatSlots {
  SlotRun run;

  template <class Visit, class Skim = NoSkim>
  FP_FN i64 each(Span share, Visit visit, Skim skim = {}) const {
    for (i64 first = share.begin; first < share.end; first += kThreads) {
      if constexpr (kSerial) first += skim(run.slots, first, share.end - first);
      const i64 index = first + thread_index();
      visit(index, index < share.end ? run.slots[index] : 0);
    }
    return run.count;
  }
};

template <class RunOf>
struct RaggedSlots {
  i64 num_runs;
  RunOf run_of;

  template <class Visit, class Skim = NoSkim>
  FP_FN i64 each(Span share, Visit visit, Skim skim = {}) const {
    if constexpr (kSerial) return each_in_turn(share.end, visit, skim);
    return walk_runs(
        num_runs, share, [&](i64 r) FP_INLINE { return r < num_runs ? run_of(r) : SlotRun{}; },
        [&](bool live, i64 index, const SlotRun& run, i64 nth, i64) FP_INLINE -> i64 {
          visit(index, live ? run.slots[nth] : 0);
          return 1;
        });
  }

  // Short runs, as evictions have, are gathered into one, so that each does not pay to start a skim. That halved the
  // time to release 4,096 rows of one page on an AMD EPYC.
  template <class Visit, class Skim>
  FP_FN i64 each_in_turn(i64 most, Visit visit, Skim skim) const {
    constexpr i64 kShort = 4, kRoom = 256;
    i64 gathered[kRoom + kShort], base = 0;
    for (i64 r = 0; r < num_runs;) {
      SlotRun next{};
      i64 count = 0;
      for (; r < num_runs && count < kRoom && (next = run_of(r)).count <= kShort; ++r) {
        for (i64 nth = 0; nth < kShort && nth < next.count; ++nth) gathered[count++] = next.slots[nth];
      }
      const SlotRun run = count ? SlotRun{{i64(gathered), sizeof(i64) | 1}, count} : next;
      r += !count;
      for (i64 nth = 0, end = lesser(run.count, most - base); nth < end; ++nth) {
        nth += skim(run.slots, nth, end - nth);
        if (nth < end) visit(base + nth, run.slots[nth]);
      }
      base += run.count;
    }
    return base;
  }
};

template <class RunOf>
FP_FN RaggedSlots<RunOf> ragged(i64 num_runs, RunOf run_of) { return {num_runs, run_of}; }

template <class R>
FP_FN void claim_page(const Pool& pool, i64 index, i64 page) {
  if (FP_UNLIKELY(!pool.main.holds(page))) {
    if (page > pool.main.capacity) {
      pool.report(index, kOutOfRange, page);
    } else if (page > 0 && (R::kFreesPage || R::kStrict)) {
      pool.report(index, kDoubleFree, page);
    }
    return;
  }
  pool.main.claim(page, index);
  if (pool.has_peer()) {
    const i64 peer = pool.peer_of(page);
    if (pool.peer.holds(peer)) pool.peer.claim(peer, index);
  }
}

// What an item won: each id is 0 where it won nothing.
struct Winnings {
  i64 page, peer;
  bool mapped;
};

template <class R>
FP_FN Winnings judge(const Pool& pool, i64 index, i64 page, bool reports) {
  if (!pool.main.won(page, index)) {
    if (R::kStrict && reports && pool.main.contains(page)) pool.report(index, kDoubleFree, page);
    return {0, 0, false};
  }
  const i64 peer = pool.mapping ? pool.peer_of(page) : 0;
  if (!pool.has_peer()) return {page, 0, peer != 0};
  if (pool.peer.won(peer, index)) return {page, peer, true};
  if (reports && peer) pool.report(index, kBadPeer, page);
  if (reports && !peer && R::kStrict && !R::kFreesPage) pool.report(index, kDoubleFree, page);
  return {page, 0, peer != 0};
}

template <class R>
FP_FN i64 count_of(Winnings won) { return pack(R::kFreesPage && won.page, won.peer != 0); }

// Free the `num_items` slots of `input`, as the host counted them.
template <class R, class Input>
FP_FN void reclaim(const Call& call, const Pool& pool, const Input& input, i64 num_items) {
  // One thread meets the items in order, so it claims and scatters in one pass. Where repeats are harmless, it leaves
  // freed pages claimed until the end, which tells a repeat from a double free.
  constexpr bool kFreesLate = kSerial && R::kFreesPage && !R::kStrict;
  Control& control = *pool.control;
  const Span share = block_share(num_items);
  const auto check_total = [&](i64 total) FP_INLINE {
    if (is_leader() && total != num_items) pool.report(0, kBadCopy, 0);
  };

  i64 tail = 0, peer_tail = 0;
  if (call.runs(kClaim)) {
    tail = pool.main.counters->tail;
    peer_tail = pool.has_peer() ? pool.peer.counters->tail : 0;
    if constexpr (!kSerial) {
      check_total(input.each(share, [&](i64 index, i64 slot) FP_INLINE {
        claim_page<R>(pool, index, pool.paging.floor(slot));
      }));
    }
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
      count += count_of<R>(judge<R>(pool, index, pool.paging.floor(slot), true));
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
  const i64 start = pool.main.wrapped(tail), peer_start = pool.peer.wrapped(peer_tail);
  const bool shared = pool.shares_ring();
  const auto scatter = [&](i64 index, i64 slot) FP_INLINE {
    const i64 page = pool.paging.floor(slot);
    if constexpr (kSerial) claim_page<R>(pool, index, page);
    const Winnings won = judge<R>(pool, index, page, call.phase == kWhole);
    const Scan scan = block_scan(count_of<R>(won));
    i64 rank = low_half(ranks + scan.before), peer_rank = high_half(ranks + scan.before);
    ranks += scan.total;
    if (shared) {  // In one ring, each peer follows its page.
      rank += peer_rank;
      peer_rank = rank + R::kFreesPage;
    }
    if (won.page && R::kFreesPage) {
      pool.main.at(start + rank) = i32(won.page);
      if (!kFreesLate) pool.main.mark_free(won.page);
    } else if (won.page) {
      pool.main.mark_held(won.page);
    }
    if (won.peer) {
      pool.peer.at(peer_start + peer_rank) = i32(won.peer);
      pool.peer.mark_free(won.peer);
    }
    if (pool.mapping) pool.map_pages(won.mapped ? won.page : 0, 0);
  };
  if constexpr (kSerial) {
    check_total(input.each(share, scatter, [&](Index slots, i64 first, i64 most) FP_INLINE {
      return skim<R>(pool, slots, first, most, start, peer_start, ranks);
    }));
    if constexpr (kFreesLate) free_claimed(pool.main, start, low_half(ranks) + shared * high_half(ranks), shared);
  } else {
    input.each(share, scatter);
  }
  barrier();
  if (is_leader()) {
    const i64 freed = call.phase == kWhole ? ranks : all_blocks;
    pool.main.counters->tail += low_half(freed);
    if (pool.has_peer()) pool.peer.counters->tail += high_half(freed);
    pool.publish_fault(call.stamp);
  }
}

// The arguments of a free of table ranges.
struct RangeArgs {
  Call call;
  Table table;
  Index rows, starts, ends;  // [num_rows]
  i64 num_rows, num_pages;
};

// Free pages `bound(start)` up to `bound(end)` of each row, where the bound rounds up or down.
template <class R, bool kRoundsUp>
FP_FN void reclaim_ranges(const RangeArgs& args) {
  const Pool pool = args.call.open();
  const PageSize paging = pool.paging;
  const auto run_of = [&](i64 r) FP_INLINE {
    const i64 row = args.rows[r], start = args.starts[r], end = args.ends[r];
    if (!args.table.covers(row, start, end)) return SlotRun{};
    const i64 first = kRoundsUp ? paging.ceil(start) : paging.floor(start);
    const i64 last = kRoundsUp ? paging.ceil(end) : paging.floor(end);
    return SlotRun{{args.table.cell(row, first * paging.size), args.table.column_step * paging.size}, last - first};
  };
  reclaim<R>(args.call, pool, ragged(args.num_rows, run_of), args.num_pages);
}

// The arguments of a free of arbitrary slots.
struct SlotArgs {
  Call call;
  SlotRun run;
};

}  // namespace fusedpool
