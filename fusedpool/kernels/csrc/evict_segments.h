#pragma once
#include "reclaim.h"

namespace fusedpool {

FP_FN void evict_segments(const Call& call, const Segments& segments) {
  reclaim<kPeerOnly | kStrict>(call, Pool(*call.pool), page_starts(segments), segments.num_pages);
}

}  // namespace fusedpool
