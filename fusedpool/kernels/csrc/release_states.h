#pragma once
#include "states.h"

namespace fusedpool {

// Free all that the rows hold, masking the entries that are -1.
FP_FN void release_states(const StateArgs& args) {
  free_entries(args, kEntries, [](StateRow) FP_INLINE { return 0; }, [](StateRow row) FP_INLINE { *row.newest = 0; });
}
FP_KERNEL(release_states, StateArgs)

}  // namespace fusedpool
