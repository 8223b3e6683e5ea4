// What the state kernels share. A row has three entries: its working slot, ping and pong, each -1 if nothing is held.
#pragma once
#include "reclaim.h"
#include "take.h"

namespace fusedpool {

constexpr int kEntries = 3;

struct StateRow {
  i64* entries;  // null where there is no such row
  i32* newest;   // 0 if ping is the newest checkpoint, 1 if pong is

  FP_FN int newest_entry() const { return 1 + *newest; }
  FP_FN int other_entry() const { return 2 - *newest; }
  // A bit for each entry that holds nothing.
  FP_FN int empty() const { return (entries[0] < 0) | (entries[1] < 0) << 1 | (entries[2] < 0) << 2; }
  FP_FN SlotRun run(int first, int count) const { return {{i64(entries + first), sizeof(i64) | 1}, count}; }
};

struct StateArgs {
  Call call;
  i64 entries;  // [max_rows, 3] int64
  i64 newest;   // [max_rows] int32
  i64 max_rows;
  Index rows;  // [num_rows], each named once
  i64 num_rows, eager;
  i64 count;  // the slots that the host expects to be taken
  i64 out;    // int64, for the kernels that return something

  FP_FN StateRow row(i64 r) const {
    const i64 row = r < num_rows ? rows[r] : -1;
    if (u64(row) >= u64(max_rows)) return {nullptr, nullptr};
    return {pointer_to<i64>(entries) + row * kEntries, pointer_to<i32>(newest) + row};
  }
};

FP_FN int count_entries(int bits) { return (bits & 1) + (bits >> 1 & 1) + (bits >> 2); }

// Give a slot to each empty entry among the bits of `wanted(row)`, or to none. Blocks past the first only help to zero.
template <class Wanted>
FP_FN void take_entries(const StateArgs& args, Wanted wanted) {
  const Pool pool = args.call.open();
  const auto missing = [&](StateRow row) FP_INLINE { return row.entries ? wanted(row) & row.empty() : 0; };
  const Grant grant = take(args.call, pool, Demand{}, [&]() FP_INLINE {
    i64 count = 0;
    for (i64 r = thread_index(); r < args.num_rows; r += kThreads) count += count_entries(missing(args.row(r)));
    count = block_sum(count);
    if (is_leader() && count != args.count) pool.report(0, kBadCopy, 0);
    return decide(pool, Demand{0, count, 0}, true);
  });
  if (!args.call.runs(kCommit) || block_index() != 0) return;
  i64 taken = 0;
  for (i64 tile = 0; tile < args.num_rows; tile += kThreads) {
    const i64 r = tile + thread_index();
    const StateRow row = args.row(r);
    const int bits = grant.granted() ? missing(row) : 0;
    const Scan scan = block_scan(count_entries(bits));
    i64 position = grant.start + taken + scan.before;
    for (int entry = 0; entry < kEntries; ++entry) {
      if (bits >> entry & 1) row.entries[entry] = pool.main.at(position++);
    }
    taken += scan.total;
    if (args.out && r < args.num_rows) pointer_to<i64>(args.out)[r] = row.entries ? row.entries[row.other_entry()] : -1;
  }
}

// Free the `per_row` entries from `first_entry(row)` on, skipping -1, and then call `after(row)`. For one block only.
template <class FirstEntry, class After>
FP_FN void free_entries(const StateArgs& args, int per_row, FirstEntry first_entry, After after) {
  const auto run_of = [&](i64 r) FP_INLINE {
    const StateRow row = args.row(r);
    return row.entries ? row.run(first_entry(row), per_row) : SlotRun{};
  };
  reclaim<Rule</*kFreesPage=*/true, /*kStrict=*/true>>(args.call, args.call.open(), ragged(args.num_rows, run_of),
                                                       args.num_rows * per_row);
  for (i64 r = thread_index(); r < args.num_rows; r += kThreads) {
    const StateRow row = args.row(r);
    if (!row.entries) continue;
    for (int k = 0, first = first_entry(row); k < per_row; ++k) row.entries[first + k] = -1;
    after(row);
  }
}

}  // namespace fusedpool
