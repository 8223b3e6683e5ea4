#pragma once
#include "states.h"

namespace fusedpool {

FP_FN void commit(const Call& call, const States& states, Index rows, i64 num_rows) {
  free_entries(
      call, {states, rows, num_rows}, states.eager ? 0 : 1, [](StateRow row) FP_INLINE { return row.newest_entry(); },
      [](StateRow row) FP_INLINE { *row.newest ^= 1; });
}

}  // namespace fusedpool
