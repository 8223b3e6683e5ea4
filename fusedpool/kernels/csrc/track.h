#pragma once
#include "acquire.h"

namespace fusedpool {

FP_FN void track(const RowsCall& call, const Entries& entries, i64 num_slots, i64* out) { acquire(call, entries, num_slots, out); }

}  // namespace fusedpool
