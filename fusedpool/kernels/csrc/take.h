// What every allocation shares: grow rows by fresh pages from the head of the ring, on both sides at once.
//
// kFill writes slots and changes nothing that it reads. kCommit marks the pages held and moves the heads.
#pragma once
#include "pool.h"
#include "runs.h"
#include "skim.h"

namespace fusedpool {

enum TakePhase : i64 { kFill = 1, kCommit };

// What the host counted, and has debited.
struct Demand {
  i64 num_tokens, num_pages, num_peers;
};

struct Grant {
  i64 start, peer_start;  // ring positions of the first page and the first peer
  i64 num_pages;          // -1 if refused

  FP_FN bool granted() const { return num_pages >= 0; }
};

// One row's growth, as the operation states it.
struct Growth {
  i64 row, old_len, new_len, window_start;
};

// The same in pages. `page_rank` and `peer_rank` count the fresh pages of the rows before it.
struct GrowthRun {
  i32 row, old_len, count, first_page, first_peer, page_rank, peer_rank;
};

// Collective: is there room, and does the device's sum agree with the host's?
FP_FN Grant decide(const Pool& pool, Demand demand, bool agrees) {
  const bool shared = pool.shares_ring();
  bool fits = demand.num_pages + (shared ? demand.num_peers : 0) <= pool.main.num_free();
  Grant grant{pool.main.wrapped(pool.main.counters->head), 0, -1};
  if (pool.has_peer()) {
    fits = fits && demand.num_peers <= pool.peer.num_free();
    grant.peer_start = pool.peer.wrapped(pool.peer.counters->head + (shared ? demand.num_pages : 0));
  }
  if (fits && agrees) grant.num_pages = demand.num_pages;
  if (is_leader() && !grant.granted()) pool.report(0, agrees ? kExhausted : kBadCopy, 0);
  return grant;
}

// Zero each of the `count` blocks about to be taken that another kind held last: old state can read as NaN keys.
FP_FN void scrub(const Pool& pool, const Side& side, i64 start, i64 count) {
  constexpr i64 kPieceWords = 4096;
  const i64 pieces = (pool.block_words + kPieceWords - 1) / kPieceWords;
  for (i64 task = block_index(); task < count * pieces; task += num_blocks()) {
    const i64 page = side.at(start + task / pieces), last_kind = load_relaxed(side.marks + page);
    if (last_kind == 0 || lesser(last_kind, kState) == lesser(side.kind, kState)) continue;
    i64* words = pool.memory + page * pool.block_words;
    const i64 first = task % pieces * kPieceWords, end = lesser(first + kPieceWords, pool.block_words);
    for (i64 word = first + thread_index(); word < end; word += kThreads) words[word] = 0;
  }
}

FP_FN void mark_taken(const Side& side, i64 start, i64 count) {
  const Span share = block_share(count);
  if constexpr (kSerial) {
    set_marks(side, start, count, side.claim_by(kUnclaimed));
  } else {
    for (i64 rank = share.begin + thread_index(); rank < share.end; rank += kThreads) {
      side.mark_held(side.at(start + rank));
    }
  }
  if (is_leader() && count) side.counters->head += count;
}

// Run an allocation. `fill()` decides, hands out the ids that `decide` points at, and returns the grant.
template <class Fill>
FP_FN Grant take(const Call& call, const Pool& pool, Demand demand, Fill fill) {
  Control& control = *pool.control;
  Grant grant;
  if (call.runs(kFill)) {
    grant = fill();
    if (pool.memory && grant.granted()) {
      scrub(pool, pool.main, grant.start, grant.num_pages);
      scrub(pool, pool.peer, grant.peer_start, demand.num_peers);
    }
    if (call.phase == kFill) {
      if (is_leader()) {
        control.start = grant.start;
        control.peer_start = grant.peer_start;
        control.granted = grant.num_pages;
      }
      return grant;
    }
    barrier();
  } else {
    grant = {control.start, control.peer_start, control.granted};
  }
  if (grant.granted()) {
    mark_taken(pool.main, grant.start, grant.num_pages);
    mark_taken(pool.peer, grant.peer_start, demand.num_peers);
  }
  if (is_leader()) pool.publish_fault(call.stamp);
  return grant;
}

// The partial page that `last_slot` is on, with its `peer`; or 0, and a fault, if it is not held.
FP_FN i64 continued_page(const Pool& pool, i64 index, i64 last_slot, i64& peer) {
  const i64 page = greater(pool.paging.floor(last_slot), 0);
  if (FP_UNLIKELY(!pool.main.holds(page))) {
    pool.report(index, kNotHeld, page);
    return 0;
  }
  if (pool.mapping) peer = pool.peer_of(page);
  return page;
}

// For a serial block: write `count` slots of one row in loops that vectorise.
template <bool kWrites, class SlotAt>
FP_FN void write_slots(i64* out, i64 cell, i64 column_step, i64 count, SlotAt slot_at) {
  for (i64 k = 0; k < count; ++k) out[k] = slot_at(k);
  if (kWrites && column_step == sizeof(i32)) {
    for (i64 k = 0; k < count; ++k) pointer_to<i32>(cell)[k] = i32(slot_at(k));
  } else if (kWrites) {
    for (i64 k = 0; k < count; ++k) *pointer_to<i32>(cell + k * column_step) = i32(slot_at(k));
  }
}

// Collective: write the new slots of `num_rows` rows, each given by `growth_of(r)`, to `out`, and if `kWrites`
// to the table. A table that is only read may be an Index of last slots in disguise, with no step between columns.
template <bool kWrites, class GrowthOf>
FP_FN Grant grow_rows(const Pool& pool, const Table& table, i64 num_rows, GrowthOf growth_of, Demand demand, i64* out) {
  const PageSize paging = pool.paging;
  // Row r in pages; `fresh` becomes its counts of new pages and new peers, packed.
  const auto measure = [&](i64 r, i64& fresh) FP_INLINE {
    fresh = 0;
    if (r >= num_rows) return GrowthRun{};
    const Growth growth = growth_of(r);
    if (!table.covers(growth.row, growth.old_len, growth.new_len)) return GrowthRun{};
    const i64 first_page = paging.ceil(growth.old_len), end_page = paging.ceil(growth.new_len);
    const i64 first_peer =
        pool.has_peer() ? lesser(greater(first_page, paging.floor(growth.window_start)), end_page) : end_page;
    fresh = pack(end_page - first_page, end_page - first_peer);
    return GrowthRun{i32(growth.row), i32(growth.old_len), i32(growth.new_len - growth.old_len),
                     i32(first_page), i32(first_peer),     0, 0};
  };

  i64 tokens = 0, pages = 0;
  for (i64 r = thread_index(); r < num_rows; r += kThreads) {
    i64 fresh;
    tokens += measure(r, fresh).count;
    pages += fresh;
  }
  tokens = block_sum(tokens);
  pages = block_sum(pages);
  const bool agrees = tokens == demand.num_tokens && pages == pack(demand.num_pages, demand.num_peers);
  const Grant grant = decide(pool, demand, agrees);
  const Span share = block_share(demand.num_tokens);
  if (FP_UNLIKELY(!agrees)) {
    for (i64 index = share.begin + thread_index(); index < share.end; index += kThreads) out[index] = 0;
    return grant;
  }

  i64 ranks = 0;
  const auto load = [&](i64 r) FP_INLINE {
    i64 fresh;
    GrowthRun run = measure(r, fresh);
    const Scan scan = block_scan(fresh);
    run.page_rank = i32(low_half(ranks + scan.before));
    run.peer_rank = i32(high_half(ranks + scan.before));
    ranks += scan.total;
    return run;
  };
  walk_runs(num_rows, share, load, [&](bool live, i64 index, const GrowthRun& run, i64 nth, i64 most) FP_INLINE -> i64 {
    if (!live) return 1;
    const i64 position = run.old_len + nth, nth_page = paging.floor(position);
    const i64 offset = position - nth_page * paging.size;
    i64 page = 0, peer = 0;
    if (FP_UNLIKELY(!grant.granted())) {
      // Padding goes into the table too, so that a later release cannot free a stale slot.
    } else if (nth_page >= run.first_page) {
      page = pool.main.at(grant.start + run.page_rank + nth_page - run.first_page);
      if (nth_page >= run.first_peer) peer = pool.peer.at(grant.peer_start + run.peer_rank + nth_page - run.first_peer);
    } else {
      page = continued_page(pool, index, Index{table.cell(0, run.old_len - 1), table.row_step}[run.row], peer);
    }
    const i64 slot = page ? page * paging.size + offset : 0, peer_slot = peer * paging.size + offset;
    const i64 cell = table.cell(run.row, position), column_step = table.column_step;
    if constexpr (kSerial) {
      if (most > 1 && paging.size > 1) {  // The rest of the page in one go.
        const i64 count = lesser(most, paging.size - offset), step = page != 0;
        write_slots<kWrites>(out + index, cell, column_step, count, [=](i64 k) FP_INLINE { return slot + k * step; });
        for (i64 k = 0; peer && k < count; ++k) pool.mapping[slot + k] = peer_slot + k;
        return count;
      }
      if (most > 1 && page) {  // Slots are pages here: copy from the ring, as far as nothing wraps or changes.
        const i32* pages = &pool.main.at(grant.start + run.page_rank + nth);
        i64 count = lesser(most, pool.main.ring + pool.main.capacity - pages);
        if (peer) {
          const i32* peers = &pool.peer.at(grant.peer_start + run.peer_rank + nth_page - run.first_peer);
          count = lesser(count, pool.peer.ring + pool.peer.capacity - peers);
          for (i64 k = 0; k < count; ++k) pool.mapping[pages[k]] = peers[k];
        } else {
          count = lesser(count, run.first_peer - nth_page);
        }
        write_slots<kWrites>(out + index, cell, column_step, count, [=](i64 k) FP_INLINE { return pages[k]; });
        return count;
      }
    }
    out[index] = slot;
    if (kWrites) *pointer_to<i32>(cell) = i32(slot);
    if (peer) pool.mapping[slot] = peer_slot;
    return 1;
  });
  return grant;
}

}  // namespace fusedpool
