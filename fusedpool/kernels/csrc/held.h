#pragma once
#include "states.h"

namespace fusedpool {

FP_FN void held([[maybe_unused]] const Call& call, const States& states, Index rows, i64 num_rows, i64* out) {
  i64 count = 0;
  for (i64 r = thread_index(); r < num_rows; r += kThreads) {
    const i64* entries = StateRows{states, rows, {}, num_rows}[r].entries;
    if (entries) count += (entries[0] > 0) + (entries[1] > 0) + (entries[2] > 0);
  }
  count = block_sum(count);
  if (is_leader()) *out = count;
}

}  // namespace fusedpool
