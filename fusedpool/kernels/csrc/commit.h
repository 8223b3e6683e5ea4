#pragma once
#include "states.h"

namespace fusedpool {

FP_FN void commit(const RowsCall& call, const States& states, Index rows, Index named, i64 num_rows) {
  free_entries(
      call, {states, rows, named, num_rows}, named.address || !states.eager,
      [](StateRow row) FP_INLINE { return row.newest_entry(); },
      [](StateRow row) FP_INLINE {
        if (row.named < 0) *row.newest ^= 1;
      });
}

}  // namespace fusedpool
