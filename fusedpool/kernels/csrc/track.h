#pragma once
#include "states.h"

namespace fusedpool {

// Write to `out` each row's other checkpoint entry, which takes a slot where it is -1.
FP_FN void track(const StateArgs& args) {
  take_entries(args, 1, [](StateRow row, int entry) FP_INLINE { return entry && entry == row.other_entry(); });
}
FP_KERNEL(track, StateArgs)

}  // namespace fusedpool
