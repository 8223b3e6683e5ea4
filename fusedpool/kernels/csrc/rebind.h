#pragma once
#include "bands.h"

namespace fusedpool {

// The phases: count the pages that must leave and those that are vacant; rank and pair them; bind the pairs.
FP_FN void rebind(const Call& call, const Band& band, i64 first, i64 end, i64 new_first, i64 new_end, i64* sources,
                  i64* targets, i64 max_moves, i64* holes, i64 num_holes) {
  const Pool& pool = *call.pool;
  i64* counts = pool.control->block_counts;
  const Span share = block_share(end - first);
  const auto leaving_or_vacant = [&](i64 index) FP_INLINE {
    if (index >= share.end) return i64(0);
    const i64 page = first + index;
    const bool bound = band.to_virtual[page] >= 0, inside = new_first <= page && page < new_end;
    return pack(bound && !inside, inside && !bound);
  };
  if (call.runs(1)) {
    each_shared(max_moves, [&](i64 k) FP_INLINE { sources[k] = targets[k] = 0; });
    each_shared(num_holes, [&](i64 k) FP_INLINE { holes[k] = 0; });
    i64 count = 0;
    for (i64 index = share.begin + thread_index(); index < share.end; index += kThreads) count += leaving_or_vacant(index);
    count = block_sum(count);
    if (thread_index() == 0) counts[block_index()] = count;
    barrier();
  }
  if (call.runs(2)) {
    i64 ranks = 0, total = 0;
    for (i64 block = thread_index(); block < num_blocks(); block += kThreads) {
      total += counts[block];
      if (block < block_index()) ranks += counts[block];
    }
    ranks = block_sum(ranks);
    total = block_sum(total);
    const i64 moves = lesser(lesser(low_half(total), high_half(total)), max_moves);
    if (is_leader() && (low_half(total) != moves || high_half(total) != moves + num_holes)) pool.report(0, kBadCopy, 0);
    for (i64 index = share.begin + thread_index(); index - thread_index() < share.end; index += kThreads) {
      const i64 kind = leaving_or_vacant(index);
      const Scan scan = block_scan(kind);
      const i64 leaving = low_half(ranks + scan.before), vacant = high_half(ranks + scan.before);
      if (low_half(kind) && leaving < moves) sources[leaving] = first + index;
      if (high_half(kind) && vacant < moves) targets[vacant] = first + index;
      if (high_half(kind) && vacant >= moves && vacant - moves < num_holes) holes[vacant - moves] = first + index;
      ranks += scan.total;
    }
    barrier();
  }
  if (call.runs(3)) {
    each_shared(max_moves, [&](i64 k) FP_INLINE {
      const i64 id = sources[k] ? band.to_virtual[sources[k]] : -1;
      if (id < 0) return;
      band.to_virtual[targets[k]] = id;
      band.to_virtual[sources[k]] = -1;
      if (band.virtual_or_padding(id)) store_relaxed(band.to_physical + id, targets[k]);
    });
    if (is_leader()) pool.publish_fault(call.stamp);
  }
}

}  // namespace fusedpool
