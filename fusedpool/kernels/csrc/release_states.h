#pragma once
#include "states.h"

namespace fusedpool {

FP_FN void release_states(const RowsCall& call, const States& states, Index rows, i64 num_rows) {
  free_entries(
      call, {states, rows, {}, num_rows}, kEntries, [](StateRow) FP_INLINE { return 0; },
      [](StateRow row) FP_INLINE { *row.newest = 0; });
}

}  // namespace fusedpool
