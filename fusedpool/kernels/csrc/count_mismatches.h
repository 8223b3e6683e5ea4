#pragma once
#include "markers.h"

namespace fusedpool {

// Add to `total` the elements of the slots whose bits differ from the marker's.
FP_FN void count_mismatches(const MarkerArgs& args) {
  const i64 count = block_sum(visit_buffers(args, [](auto* element, auto marker) FP_INLINE { return *element != marker; }));
  if (thread_index() == 0 && count) atomic_add(pointer_to<i64>(args.total), count);
}
FP_KERNEL(count_mismatches, MarkerArgs)

}  // namespace fusedpool
