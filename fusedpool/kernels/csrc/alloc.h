#pragma once
#include "take.h"

namespace fusedpool {

struct AllocArgs {
  Call call;
  Demand demand;
  i64 out;  // [num_tokens] int64
};

// Hand out `num_tokens` slots on fresh pages.
FP_FN void alloc(const AllocArgs& args) {
  const Pool pool = args.call.open();
  const auto growth_of = [&](i64) FP_INLINE { return Growth{0, 0, args.demand.num_tokens, 0}; };
  take(args.call, pool, args.demand, [&]() FP_INLINE {
    return grow_rows<false>(pool, Table{0, 0, 0, 1, args.demand.num_tokens}, 1, growth_of, args.demand, pointer_to<i64>(args.out));
  });
}
FP_KERNEL(alloc, AllocArgs)

}  // namespace fusedpool
