#pragma once
#include "states.h"

namespace fusedpool {

// Move each row's newest checkpoint, or its -1, to `out`. The slot stays held, as a cache's.
FP_FN void donate(const StateArgs& args) {
  const Pool pool = args.call.open();
  Side donated = pool.main;
  donated.kind = kDonated;
  for (i64 r = thread_index(); r < args.num_rows; r += kThreads) {
    const StateRow row = args.row(r);
    const i64 slot = row.entries ? row.entries[row.newest_entry()] : -1;
    const bool held = pool.main.holds(slot);
    if (held) donated.mark_held(slot);
    if (!held && slot > 0) pool.report(r, kNotHeld, slot);
    if (row.entries) row.entries[row.newest_entry()] = -1;
    pointer_to<i64>(args.out)[r] = held ? slot : -1;
  }
  barrier();
  if (is_leader()) pool.publish_fault(args.call.stamp);
}
FP_KERNEL(donate, StateArgs)

}  // namespace fusedpool
