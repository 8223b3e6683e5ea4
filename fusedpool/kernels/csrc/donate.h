#pragma once
#include "arguments.h"

namespace fusedpool {

FP_FN void donate(const Call& call, const Entries& entries, i64* out) {
  const Pool pool = *call.pool;
  Ring donated = pool.pages;
  donated.kind = kDonated;
  for (i64 r = thread_index(); r < entries.num_items; r += kThreads) {
    const i64 cell = entries.cell(r), slot = cell < 0 ? -1 : entries.slots[cell];
    const bool held = pool.pages.holds(slot);
    if (held) donated.set_held(slot);
    if (!held && slot > 0) pool.report(r, kNotHeld, slot);
    if (cell >= 0) entries.slots[cell] = entries.no_slot();
    out[r] = held ? slot : -1;
  }
  barrier();
  if (is_leader()) pool.publish_fault(call.stamp);
}

}  // namespace fusedpool
