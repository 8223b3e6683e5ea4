#pragma once
#include "reclaim.h"

namespace fusedpool {

// Free the window peers of pages floor(start / P) up to floor(end / P) of each row.
FP_FN void evict(const RangeArgs& args) {
  reclaim_ranges<Rule</*kFreesPage=*/false, /*kStrict=*/true>, /*kRoundsUp=*/false>(args);
}
FP_KERNEL(evict, RangeArgs)

}  // namespace fusedpool
