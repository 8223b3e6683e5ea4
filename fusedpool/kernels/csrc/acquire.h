#pragma once
#include "states.h"

namespace fusedpool {

// Give each row a working slot and both checkpoints if eager, or one if lazy, less what it holds.
FP_FN void acquire(const StateArgs& args) {
  take_entries(args, [&](StateRow row) FP_INLINE {
    return args.eager ? 0b111 : row.empty() >> 1 == 0b11 ? 1 | 1 << row.newest_entry() : 1;
  });
}
FP_KERNEL(acquire, StateArgs)

}  // namespace fusedpool
