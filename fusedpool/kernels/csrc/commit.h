#pragma once
#include "states.h"

namespace fusedpool {

// Make each row's other entry its newest checkpoint. If lazy, free the old one.
FP_FN void commit(const StateArgs& args) {
  free_entries(
      args, args.eager ? 0 : 1, [](StateRow row) FP_INLINE { return row.newest_entry(); },
      [](StateRow row) FP_INLINE { *row.newest ^= 1; });
}
FP_KERNEL(commit, StateArgs)

}  // namespace fusedpool
