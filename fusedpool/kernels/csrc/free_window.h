#pragma once
#include "reclaim.h"

namespace fusedpool {

// Free the window peer of each page that the slots touch, where it still has one.
FP_FN void free_window(const SlotArgs& args) {
  reclaim<Rule</*kFreesPage=*/false, /*kStrict=*/false>>(args.call, args.call.open(), FlatSlots{args.run}, args.run.count);
}
FP_KERNEL(free_window, SlotArgs)

}  // namespace fusedpool
