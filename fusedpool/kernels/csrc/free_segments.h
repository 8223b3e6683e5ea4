#pragma once
#include "reclaim.h"

namespace fusedpool {

struct SegmentArgs {
  Call call;
  SlotRun first;  // passed by value, so that a lone segment needs no upload
  i64 others;     // [num_segments - 1] SlotRun
  i64 num_segments, num_pages;
};

// Free the pages of each segment, and those of their window peers that are left.
FP_FN void free_segments(const SegmentArgs& args) {
  const auto run_of = [&](i64 r) FP_INLINE {
    SlotRun run = args.first;
    if (r) run = pointer_to<const SlotRun>(args.others)[r - 1];
    return run;
  };
  reclaim<Rule</*kFreesPage=*/true, /*kStrict=*/true>>(args.call, args.call.open(), ragged(args.num_segments, run_of),
                                                       args.num_pages);
}
FP_KERNEL(free_segments, SegmentArgs)

}  // namespace fusedpool
