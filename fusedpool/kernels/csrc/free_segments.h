#pragma once
#include "reclaim.h"

namespace fusedpool {

FP_FN void free_segments(const Call& call, const Segments& segments) {
  reclaim<kFreesPage | kStrict>(call, Pool(*call.pool), page_starts(segments), segments.num_pages);
}

}  // namespace fusedpool
