#pragma once
#include "states.h"

namespace fusedpool {

// Write to `out` how many slots the rows hold.
FP_FN void held(const StateArgs& args) {
  i64 count = 0;
  for (i64 r = thread_index(); r < args.num_rows; r += kThreads) {
    const StateRow row = args.row(r);
    if (row.entries) count += row.num_held();
  }
  count = block_sum(count);
  if (is_leader()) *pointer_to<i64>(args.out) = count;
}
FP_KERNEL(held, StateArgs)

}  // namespace fusedpool
