#pragma once
#include "reclaim.h"

namespace fusedpool {

// Free each page that the slots touch, and its window peer.
FP_FN void free(const SlotArgs& args) {
  reclaim<Rule</*kFreesPage=*/true, /*kStrict=*/false>>(args.call, args.call.open(), FlatSlots{args.run}, args.run.count);
}
FP_KERNEL(free, SlotArgs)

}  // namespace fusedpool
