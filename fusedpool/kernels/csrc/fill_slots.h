#pragma once
#include "markers.h"

namespace fusedpool {

// Write the marker to every element of the slots, in every buffer.
FP_FN void fill_slots(const MarkerArgs& args) {
  visit_buffers(args, [](auto* element, auto marker) FP_INLINE {
    store_relaxed(element, marker);  // A slot may be named twice.
    return 0;
  });
}
FP_KERNEL(fill_slots, MarkerArgs)

}  // namespace fusedpool
