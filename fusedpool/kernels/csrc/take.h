// What every allocation shares: grow rows by fresh pages from the head of the ring, on both sides at once.
//
// kFill writes slots and changes nothing that it reads. kCommit sets the pages held and moves the heads.
// A phase that is launched twice in a row does no more than once, which is how an interrupted call is finished.
#pragma once
#include "growth.h"
#include "repeats.h"

#ifdef FP_SERIAL
#include "cpu/take.h"
#else
namespace fusedpool {

// Collective: write the rows' new slots to `out` and to the table, a thread to a slot.
template <Style kStyle, class RunOf>
FP_FN void write_slots(const Pool& pool, const Table& table, i64 num_rows, RunOf run_of, Grant grant, i64 num_tokens,
                       i64* out) {
  const i64 start = pool.pages.wrapped(grant.head), peer_start = pool.peers.wrapped(grant.peer_head);
  i64 ranks = 0;
  const auto load = [&](i64 r) FP_INLINE {
    GrowthRun run = r < num_rows ? run_of(r) : GrowthRun{};
    const Scan scan = block_scan(run.fresh());
    run.page_rank = i32(low_half(ranks + scan.before));
    run.peer_rank = i32(high_half(ranks + scan.before));
    ranks += scan.total;
    return run;
  };
  walk_runs(num_rows, block_share(num_tokens), load, [&](i64 index, const GrowthRun& run, i64 nth) FP_INLINE {
    const i64 position = run.start + nth, nth_page = pool.floor(position), offset = position - nth_page * pool.page_size;
    i64 page = 0, peer = 0;
    const bool fresh = nth_page >= run.first_page;
    if (grant.granted() && (!fresh || (kStyle == kOneEach && run.start))) page = last_page(pool, table, run, index, peer);
    if (grant.granted() && fresh) {
      page = pool.pages.at(start + run.page_rank + nth_page - run.first_page);
      peer = nth_page >= run.first_peer ? pool.peers.at(peer_start + run.peer_rank + nth_page - run.first_peer) : 0;
    }
    // Padding goes into the table too, so that a later release cannot free a stale slot.
    const i64 slot = page ? page * pool.page_size + offset : 0;
    out[index] = slot;
    if (kStyle != kReadOnly) *pointer_to<i32>(table.cell(run.row, position)) = i32(slot);
    if (peer) pool.mapping[slot] = peer * pool.page_size + offset;
  });
}

// Write one run of slots on fresh pages to `out`. A token's number alone gives its slot.
FP_FN void write_fresh(const Pool& pool, Grant grant, i64 num_tokens, i64* out) {
  const i64 start = pool.pages.wrapped(grant.head), peer_start = pool.peers.wrapped(grant.peer_head);
  const Span share = block_share(num_tokens);
  const bool peered = grant.granted() && pool.has_peers();
  for (i64 first = share.begin + thread_index(); first < share.end; first += kWideDepth * kThreads) {
    using Wide = Tile<kWideDepth>;
    i32 rank[kWideDepth], page[kWideDepth] = {}, peer[kWideDepth] = {};
    Wide::each([&](int k) FP_INLINE { rank[k] = i32(pool.floor(lesser(first + k * kThreads, share.end - 1))); });
    if (grant.granted()) Wide::each([&](int k) FP_INLINE { page[k] = pool.pages.at(start + rank[k]); });
    if (peered) Wide::each([&](int k) FP_INLINE { peer[k] = pool.peers.at(peer_start + rank[k]); });
    Wide::each([&](int k) FP_INLINE {
      const i64 index = first + k * kThreads;
      const i32 size = i32(pool.page_size), offset = i32(index) - rank[k] * size, slot = page[k] * size + offset;
      if (index < share.end) out[index] = grant.granted() ? slot : 0;
      if (index < share.end && peered) pool.mapping[slot] = peer[k] * size + offset;
    });
  }
}

FP_FN void set_taken(const Ring& ring, i64 head, i64 count) {
  const Span share = block_share(count);
  const i64 start = ring.wrapped(head);
  for (i64 rank = share.begin + thread_index(); rank < share.end; rank += kThreads) ring.set_held(ring.at(start + rank));
}

}  // namespace fusedpool
#endif

namespace fusedpool {

// Zero the `count` blocks about to be taken, or those that another kind held last: old state can read as NaN keys.
FP_FN void zero_blocks(const Pool& pool, const Ring& ring, i64 head, i64 count) {
  constexpr i64 kPieceWords = 4096;
  const i64 start = ring.wrapped(head), pieces = (pool.block_words + kPieceWords - 1) / kPieceWords;
  for (i64 task = block_index(); task < count * pieces; task += num_blocks()) {
    const i64 page = ring.at(start + task / pieces), last_kind = load_relaxed(ring.status + page);
    if (!pool.clears_all && (last_kind == 0 || lesser(last_kind, kState) == lesser(ring.kind, kState))) continue;
    i64* words = pool.memory + page * pool.block_words;
    const i64 first = task % pieces * kPieceWords, end = lesser(first + kPieceWords, pool.block_words);
    for (i64 word = first + thread_index(); word < end; word += kThreads) words[word] = 0;
  }
}

// Run an allocation. `fill()` decides, hands out the ids that the grant points at, and returns it.
template <class Fill>
FP_FN Grant take(const Call& call, const Pool& pool, i64 num_peers, Fill fill) {
  Control& control = *pool.control;
  Grant grant;
  if (call.runs(kFill)) {
    grant = fill();
    if (pool.memory && grant.granted()) {
      zero_blocks(pool, pool.pages, grant.head, grant.num_pages);
      zero_blocks(pool, pool.peers, grant.peer_head, num_peers);
    }
    if (call.phase == kFill) {
      if (is_leader()) {
        control.start = grant.head;
        control.peer_start = grant.peer_head;
        control.granted = grant.num_pages;
      }
      return grant;
    }
    barrier();
  } else {
    grant = {control.start, control.peer_start, control.granted};
  }
  if (grant.granted()) {
    set_taken(pool.pages, grant.head, grant.num_pages);
    set_taken(pool.peers, grant.peer_head, num_peers);
    if (is_leader()) pool.pages.counters->head = grant.head + grant.num_pages;
    if (is_leader() && num_peers) pool.peers.counters->head = grant.peer_head + num_peers;
  }
  if (is_leader()) pool.publish_fault(call.stamp);
  return grant;
}

// Grow `num_rows` rows, each given by `growth_of(r)`. A table that is not written need only hold each row's last slot:
// it may be an Index of those, with no stride between columns.
template <Style kStyle, class GrowthOf>
FP_FN void grow_rows(const Call& call, const Table& table, i64 num_rows, GrowthOf growth_of, Demand demand, i64* out) {
  const Pool pool = *call.pool;
  const auto run_of = [&](i64 r) FP_INLINE { return measure(pool, table, growth_of(r)); };
  take(call, pool, demand.num_peers, [&]() FP_INLINE {
    i64 tokens = 0, fresh = 0;
    for (i64 r = thread_index(); r < num_rows; r += kThreads) {
      const GrowthRun run = run_of(r);
      tokens += run.count;
      fresh += run.fresh();
    }
    tokens = block_sum(tokens);
    fresh = block_sum(fresh);
    const bool agrees = tokens == demand.num_tokens && fresh == pack(demand.num_pages, demand.num_peers);
    const Grant grant = decide(pool, demand, agrees);
    if (agrees) {
      write_slots<kStyle>(pool, table, num_rows, run_of, grant, tokens, out);
    } else {
      const Span share = block_share(demand.num_tokens);
      for (i64 index = share.begin + thread_index(); index < share.end; index += kThreads) out[index] = 0;
    }
    return grant;
  });
}

FP_FN Demand demand_of(const Batch& batch) { return {batch.num_tokens, batch.num_pages, batch.num_peers}; }

}  // namespace fusedpool
