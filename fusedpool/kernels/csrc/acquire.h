#pragma once
#include "states.h"

namespace fusedpool {

// Give each row a working slot and both checkpoints if eager, or one if lazy, less what it holds.
FP_FN void acquire(const StateArgs& args) {
  take_entries(args, args.eager ? 3 : 2, [&](StateRow row, int entry) FP_INLINE {
    return entry == 0 || args.eager || (entry == row.newest_entry() && row.entries[3 - entry] < 0);
  });
}
FP_KERNEL(acquire, StateArgs)

}  // namespace fusedpool
