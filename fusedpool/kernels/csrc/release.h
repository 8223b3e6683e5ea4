#pragma once
#include "reclaim.h"

namespace fusedpool {

FP_FN void release(const Call& call, const Table& table, const Batch& batch) {
  const Pool pool = *call.pool;
  reclaim<kFreesPage | kStrict>(call, pool, page_starts(pool, table, batch, pool.page_size - 1), batch.num_pages);
}

}  // namespace fusedpool
