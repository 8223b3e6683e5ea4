#pragma once
#include "take.h"

namespace fusedpool {

// Blocks past the first only help to zero.
FP_FN void acquire(const RowsCall& call, Entries entries, i64 num_slots, i64* out) {
  const Pool pool = *call.pool;
  if (FP_UNLIKELY(has_repeats(call, entries.num_items, [&](i64 r) FP_INLINE { return entries.cell(r); }))) {
    if (is_leader() && call.phase != kCommit) pool.report(0, kBadCopy, 0);
    entries.max_rows = 0;
  }
  const auto is_empty = [&](i64 cell) FP_INLINE { return cell >= 0 && entries.slots[cell] <= 0; };
  const Grant grant = take(call, pool, 0, [&]() FP_INLINE {
    i64 count = 0;
    for (i64 r = thread_index(); r < entries.num_items; r += kThreads) count += is_empty(entries.cell(r));
    count = block_sum(count);
    if (is_leader() && count != num_slots) pool.report(0, kBadCopy, 0);
    return decide(pool, Demand{0, count, 0}, true);
  });
  if (!call.runs(kCommit) || block_index() != 0) return;
  i64 next = pool.pages.wrapped(grant.head);
  for (i64 r = thread_index(); r - thread_index() < entries.num_items; r += kThreads) {
    const i64 cell = entries.cell(r);
    const bool fills = grant.granted() && is_empty(cell);
    const Scan scan = block_scan(fills);
    if (fills) entries.slots[cell] = pool.pages.at(next + scan.before);
    next += scan.total;
    const i64 slot = greater(cell < 0 ? -1 : entries.slots[cell], entries.no_slot());
    if (entries.working && cell >= 0 && entries.columns[r] == 0) entries.working[entries.rows[r]] = i32(slot);
    if (r < entries.num_items) out[r] = slot;
  }
}

}  // namespace fusedpool
