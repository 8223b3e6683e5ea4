#pragma once
#include "take.h"

namespace fusedpool {

FP_FN void extend(const Call& call, const Table& table, const Batch& batch, i64* out) {
  const auto growth_of = [&](i64 r) FP_INLINE {
    return Growth{batch.rows[r], batch.starts[r], batch.ends[r], batch.window_start(r)};
  };
  grow_rows<true>(call, table, batch.num_rows, growth_of, demand_of(batch), out);
}

}  // namespace fusedpool
