#pragma once
#include "arguments.h"

namespace fusedpool {

FP_FN void held([[maybe_unused]] const Call& call, const Entries& entries, i64* out) {
  i64 count = 0;
  for (i64 r = thread_index(); r < entries.num_items; r += kThreads) {
    const i64 cell = entries.cell(r);
    count += cell >= 0 && entries.slots[cell] > 0;
  }
  count = block_sum(count);
  if (is_leader()) *out = count;
}

}  // namespace fusedpool
