// The caller's tensors, and the walk that deals ragged runs out to threads one item each.
#pragma once
#include "block.h"

namespace fusedpool {

// A strided int32 or int64 vector. Strides are multiples of 4 bytes, which leaves bit 0 of `step` to say "int64".
struct Index {
  i64 address, step;

  FP_FN i64 operator[](i64 position) const {
    const i64 element = address + position * (step & ~1LL);
    return step & 1 ? *pointer_to<const i64>(element) : *pointer_to<const i32>(element);
  }
};

// [num_rows, width] int32 slots. Steps are in bytes.
struct Table {
  i64 address, row_step, column_step, num_rows, width;

  FP_FN i64 cell(i64 row, i64 column) const { return address + row * row_step + column * column_step; }
  // The host has checked its own copy of the bounds; this keeps a device copy that differs inside the table.
  FP_FN bool covers(i64 row, i64 start, i64 end) const {
    return u64(row) < u64(num_rows) && 0 <= start && start <= end && end <= width;
  }
};

// Collective: visit the items in `share` of runs laid end to end, in order, and return how many items there are.
//
// `load(r)` gives run r, with its `count`; it is called by all threads, also past `num_runs`, and so may scan.
// `visit(live, index, run, offset, most)` is called by all threads too, with `live` false for those with no item.
// A serial block may deal with up to `most` items at once; `visit` returns how many it did.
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
    for (i64 first = greater(base, share.begin); first < end;) {
      const i64 index = first + thread_index();
      int found = 0;  // the last run that starts at or before `index`, which passes over empty ones
      for (int half = kThreads / 2; half; half /= 2) {
        if (starts.of[found + half] <= index) found += half;
      }
      const i64 done = visit(index < end, index, runs.of[found], index - starts.of[found], end - index);
      first += kSerial ? done : kThreads;
    }
    barrier();
    base += scan.total;
  }
  return base;
}

static_assert((kThreads & (kThreads - 1)) == 0, "the search over runs needs a power of two");

}  // namespace fusedpool
