// Runs of slots, and the walk that deals ragged runs out to threads one item each.
#pragma once
#include "arguments.h"

namespace fusedpool {

static_assert((kThreads & (kThreads - 1)) == 0, "the search over runs needs a power of two");

// Collective: visit the items in `share` of runs laid end to end, in order, and return how many items there are.
//
// `load(r)` gives run r, with its `count`; it is called by all threads, also past `num_runs`, and so may scan.
// `visit(live, index, run, offset)` is called by all threads too, with `live` false for those with no item.
template <class Load, class Visit>
FP_FN i64 walk_runs(i64 num_runs, Span share, Load load, Visit visit) {
  using Run = decltype(load(0));
  FP_SHARED(PerThread<Run>, runs);
  FP_SHARED(PerThread<i64>, starts);
  i64 base = 0;
  for (i64 tile = 0; tile < num_runs; tile += kThreads) {
    const Run own = load(tile + thread_index());
    const Scan scan = block_scan(own.count);
    runs.of[thread_index()] = own;
    starts.of[thread_index()] = base + scan.before;
    barrier();
    const i64 end = lesser(base + scan.total, share.end);
    for (i64 first = greater(base, share.begin); first < end; first += kThreads) {
      const i64 index = first + thread_index();
      int found = 0;  // the last run that starts at or before `index`, which passes over empty ones
      for (int half = kThreads / 2; half; half /= 2) {
        if (starts.of[found + half] <= index) found += half;
      }
      visit(index < end, index, runs.of[found], index - starts.of[found]);
    }
    barrier();
    base += scan.total;
  }
  return base;
}

struct SlotRun {
  Index slots;
  i64 count;
};

// The two kinds of input to a free. `each(share, visit)` is collective: it calls `visit(index, slot)` on every thread,
// with slot 0 where a thread has no item, and returns how many items the input holds.
struct FlatSlots {
  SlotRun run;
  static constexpr i64 num_runs = 1;

  FP_FN SlotRun run_of(i64) const { return run; }

  template <class Visit>
  FP_FN i64 each(Span share, Visit visit) const {
    for (i64 index = share.begin + thread_index(); index - thread_index() < share.end; index += kThreads) {
      visit(index, index < share.end ? run.slots[index] : 0);
    }
    return run.count;
  }
};

template <class RunOf>
struct RaggedSlots {
  i64 num_runs;
  RunOf run_of;

  template <class Visit>
  FP_FN i64 each(Span share, Visit visit) const {
    return walk_runs(
        num_runs, share, [&](i64 r) FP_INLINE { return r < num_runs ? run_of(r) : SlotRun{}; },
        [&](bool live, i64 index, const SlotRun& run, i64 nth) FP_INLINE { visit(index, live ? run.slots[nth] : 0); });
  }
};

template <class RunOf>
FP_FN RaggedSlots<RunOf> ragged(i64 num_runs, RunOf run_of) { return {num_runs, run_of}; }

// The first slots of each row's pages, from its start up to its end once `rounding` is added to both.
FP_FN auto page_starts(const Pool& pool, const Table& table, const Batch& batch, i64 rounding) {
  return ragged(batch.num_rows, [&pool, &table, &batch, rounding](i64 r) FP_INLINE {
    const i64 row = batch.rows[r], start = batch.starts[r], end = batch.ends[r];
    if (!table.covers(row, start, end)) return SlotRun{};
    const i64 first = pool.floor(start + rounding), count = pool.floor(end + rounding) - first;
    return SlotRun{{table.cell(row, first * pool.page_size), table.column_stride * pool.page_size}, count};
  });
}

FP_FN auto page_starts(const Segments& segments) {
  return ragged(segments.num_segments, [&segments](i64 r) FP_INLINE {
    SlotRun run{segments.first, segments.first_count};
    if (r) run = reinterpret_cast<const SlotRun*>(segments.others)[r - 1];
    return run;
  });
}

// What a free does is a set of these. Without kFreesPage only the window peer is freed; with kStrict a repeat is a fault.
constexpr int kPeerOnly = 0, kFreesPage = 1, kStrict = 2;

}  // namespace fusedpool
