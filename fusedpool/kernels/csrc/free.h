#pragma once
#include "reclaim.h"

namespace fusedpool {

FP_FN void free(const Call& call, Index slots, i64 count) {
  reclaim<kFreesPage>(call, Pool(*call.pool), FlatSlots{{slots, count}}, count);
}

}  // namespace fusedpool
