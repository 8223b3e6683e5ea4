#pragma once
#include "states.h"

namespace fusedpool {

FP_FN void track(const RowsCall& call, const States& states, Index rows, Index named, i64 num_rows, i64 num_slots, i64* out) {
  const auto wanted = [](StateRow row, int entry) FP_INLINE { return entry && entry == row.other_entry(); };
  take_entries(call, {states, rows, named, num_rows}, wanted, num_slots, out);
}

}  // namespace fusedpool
