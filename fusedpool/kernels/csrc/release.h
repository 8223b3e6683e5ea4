#pragma once
#include "reclaim.h"

namespace fusedpool {

// Free pages ceil(start / P) up to ceil(end / P) of each row, and those of their window peers that are left.
FP_FN void release(const RangeArgs& args) {
  reclaim_ranges<Rule</*kFreesPage=*/true, /*kStrict=*/true>, /*kRoundsUp=*/true>(args);
}
FP_KERNEL(release, RangeArgs)

}  // namespace fusedpool
