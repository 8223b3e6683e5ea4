#pragma once
#include "reclaim.h"

namespace fusedpool {

FP_FN void commit(const Call& call, const Entries& entries) {
  const auto run_of = [&](i64 r) FP_INLINE {
    const i64 cell = entries.cell(r);
    return cell < 0 ? SlotRun{} : SlotRun{{i64(entries.slots + cell), sizeof(i64) | 1}, 1};
  };
  reclaim<kFreesPage | kStrict>(call, Pool(*call.pool), ragged(entries.num_items, run_of), entries.num_items);
  for (i64 r = thread_index(); r < entries.num_items; r += kThreads) {
    if (const i64 cell = entries.cell(r); cell >= 0) entries.slots[cell] = entries.no_slot();
  }
}

}  // namespace fusedpool
