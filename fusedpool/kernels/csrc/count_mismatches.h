#pragma once
#include "markers.h"

namespace fusedpool {

FP_FN void count_mismatches(const i64* buffers, i64 num_buffers, Index slots, i64 count, i64* total) {
  const auto differs = [](auto* element, auto marker) FP_INLINE { return *element != marker; };
  const i64 found = block_sum(visit_buffers(buffers, num_buffers, slots, count, differs));
  if (thread_index() == 0 && found) atomic_add(total, found);
}

}  // namespace fusedpool
