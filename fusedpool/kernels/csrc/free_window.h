#pragma once
#include "reclaim.h"

namespace fusedpool {

FP_FN void free_window(const Call& call, Index slots, i64 count) {
  reclaim<kPeerOnly>(call, Pool(*call.pool), FlatSlots{{slots, count}}, count);
}

}  // namespace fusedpool
