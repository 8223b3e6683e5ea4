#pragma once
#include "markers.h"

namespace fusedpool {

FP_FN void fill_slots(const i64* buffers, i64 num_buffers, Index slots, i64 count) {
  visit_buffers(buffers, num_buffers, slots, count, [](auto* element, auto marker) FP_INLINE {
    store_relaxed(element, marker);  // A slot may be named twice.
    return 0;
  });
}

}  // namespace fusedpool
