#pragma once
#include "states.h"

namespace fusedpool {

FP_FN void acquire(const RowsCall& call, const States& states, Index rows, Index named, i64 num_rows, i64 num_slots, i64* out) {
  const auto wanted = [&](StateRow row, int entry) FP_INLINE {
    return entry == 0 || states.eager || (entry == row.newest_entry() && row.entries[3 - entry] <= 0);
  };
  take_entries(call, {states, rows, named, num_rows}, wanted, num_slots, out);
}

}  // namespace fusedpool
