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
  FP_FN int num_held() const { return (entries[0] >= 0) + (entries[1] >= 0) + (entries[2] >= 0); }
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

// Call `visit(entry, nth)` for each empty entry of `row` that is `wanted(row, entry)`, and return how many there were.
template <class Wanted, class Visit>
FP_FN int each_missing(StateRow row, Wanted wanted, Visit visit) {
  int count = 0;
  for (int entry = 0; row.entries && entry < kEntries; ++entry) {
    if (wanted(row, entry) && FP_LIKELY(row.entries[entry] < 0)) visit(entry, count++);
  }
  return count;
}

template <class Wanted>
FP_FN int count_missing(StateRow row, Wanted wanted) {
  return each_missing(row, wanted, [](int, int) FP_INLINE {});
}

// Collective: give the ids from ring position `start` on to the missing entries, and return how many that is.
template <class Wanted>
FP_FN i64 hand_out(const StateArgs& args, const Side& side, i64 start, Wanted wanted) {
  i64 taken = 0;
  for (i64 tile = 0; tile < args.num_rows; tile += kThreads) {
    const i64 r = tile + thread_index();
    const StateRow row = args.row(r);
    const Scan scan = block_scan(kSerial ? 0 : count_missing(row, wanted));
    const int count = each_missing(row, wanted, [&](int entry, int nth) FP_INLINE {
      row.entries[entry] = side.at(start + taken + scan.before + nth);
    });
    taken += kSerial ? count : scan.total;
    if (args.out && r < args.num_rows) pointer_to<i64>(args.out)[r] = row.entries ? row.entries[row.other_entry()] : -1;
  }
  return taken;
}

// Give a slot to each empty entry that is wanted, at most `per_row`, or to none. Blocks past the first only help to zero.
template <class Wanted>
FP_FN void take_entries(const StateArgs& args, int per_row, Wanted wanted) {
  const Pool pool = args.call.open();
  // Where the most that the rows could need fits, one thread counts as it hands out.
  const bool at_once = kSerial && per_row * args.num_rows <= pool.main.num_free();
  const Grant grant = take(args.call, pool, Demand{}, [&]() FP_INLINE {
    i64 count = at_once ? hand_out(args, pool.main, pool.main.wrapped(pool.main.counters->head), wanted) : 0;
    for (i64 r = thread_index(); !at_once && r < args.num_rows; r += kThreads) count += count_missing(args.row(r), wanted);
    count = block_sum(count);
    if (is_leader() && count != args.count) pool.report(0, kBadCopy, 0);
    return decide(pool, Demand{0, count, 0}, true);
  });
  if (at_once || !args.call.runs(kCommit) || block_index() != 0) return;
  hand_out(args, pool.main, grant.start,
           [&](StateRow row, int entry) FP_INLINE { return grant.granted() && wanted(row, entry); });
}

// Call `visit(entry)` for `count` entries from `first` on. Unrolled, so that no address has to wait for `first`.
template <class Visit>
FP_FN void each_entry(int first, int count, Visit visit) {
  for (int entry = 0; entry < kEntries; ++entry) {
    if (entry >= first && entry < first + count) visit(entry);
  }
}

// For a serial block: the same as `reclaim` of the entries.
template <class FirstEntry>
FP_FN void skim_entries(const StateArgs& args, int per_row, FirstEntry first_entry) {
  const Pool pool = args.call.open();
  const Side& side = pool.main;
  const i32 held = side.claim_by(kUnclaimed);
  i32 *next = side.ring + side.wrapped(side.counters->tail), *const end = side.ring + side.capacity;
  i64 freed = 0, strays = 0;
  for (i64 r = 0; r < args.num_rows; ++r) {
    const StateRow row = args.row(r);
    if (FP_UNLIKELY(!row.entries)) {
      ++strays;
      continue;
    }
    const int first = first_entry(row);
    each_entry(first, per_row, [&](int entry) FP_INLINE {
      const i64 slot = row.entries[entry];
      if (slot <= 0) return;
      if (FP_UNLIKELY(slot > side.capacity || side.marks[slot] != held)) {
        return pool.report((r - strays) * per_row + entry - first, slot > side.capacity ? kOutOfRange : kDoubleFree, slot);
      }
      side.mark_free(slot);
      *next = i32(slot);
      if (FP_UNLIKELY(++next == end)) next = side.ring;
      ++freed;
    });
  }
  if (strays && per_row) pool.report(0, kBadCopy, 0);
  side.counters->tail += freed;
  pool.publish_fault(args.call.stamp);
}

// Free the `per_row` entries from `first_entry(row)` on, skipping -1, and then call `after(row)`. For one block only.
template <class FirstEntry, class After>
FP_FN void free_entries(const StateArgs& args, int per_row, FirstEntry first_entry, After after) {
  if constexpr (kSerial) {
    skim_entries(args, per_row, first_entry);
  } else {
    const auto run_of = [&](i64 r) FP_INLINE {
      const StateRow row = args.row(r);
      return row.entries ? row.run(first_entry(row), per_row) : SlotRun{};
    };
    reclaim<Rule</*kFreesPage=*/true, /*kStrict=*/true>>(args.call, args.call.open(), ragged(args.num_rows, run_of),
                                                         args.num_rows * per_row);
  }
  for (i64 r = thread_index(); r < args.num_rows; r += kThreads) {
    const StateRow row = args.row(r);
    if (!row.entries) continue;
    each_entry(first_entry(row), per_row, [&](int entry) FP_INLINE { row.entries[entry] = -1; });
    after(row);
  }
}

}  // namespace fusedpool
