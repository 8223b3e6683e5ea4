#pragma once
#include "arguments.h"

namespace fusedpool {

// The statuses say which ids are free, in order, so compacting them is the sort. The first phase counts each block's
// share, and the second writes the ring. Neither changes what it reads.
FP_FN void sort_free(const Call& call, i64 num_pages) {
  const Ring ring = call.pool->pages;
  i64* block_counts = call.pool->control->block_counts;
  const Span share = block_share(num_pages);
  const auto is_free = [&](i64 index) FP_INLINE { return index < share.end && ring.status[index + 1] <= kUnclaimed; };

  if (call.phase == 1) {
    i64 count = 0;
    for (i64 index = share.begin + thread_index(); index < share.end; index += kThreads) count += is_free(index);
    count = block_sum(count);
    if (thread_index() == 0) block_counts[block_index()] = count;
    return;
  }

  i64 earlier = 0;
  for (int block = thread_index(); block < block_index(); block += kThreads) earlier += block_counts[block];
  i64 position = ring.wrapped(ring.counters->head) + block_sum(earlier);
  for (i64 first = share.begin; first < share.end; first += kThreads) {
    const i64 index = first + thread_index();
    const bool found = is_free(index);
    const Scan scan = block_scan(found);
    if (found) ring.at(position + scan.before) = i32(index + 1);
    position += scan.total;
  }
}

}  // namespace fusedpool
