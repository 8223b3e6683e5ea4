#pragma once
#include "take.h"

namespace fusedpool {

struct AppendArgs {
  Call call;
  Index last_slots, old_lens, new_lens;  // [num_rows]
  Index window_starts;                   // as in extend
  i64 num_rows;
  Demand demand;
  i64 out;  // [num_tokens] int64
};

// Extend with no table: each row's partial page is the one that its last slot is on.
FP_FN void append(const AppendArgs& args) {
  const Pool pool = args.call.open();
  const Table lasts{args.last_slots.address, args.last_slots.step, 0, args.num_rows, 0x7fffffff};
  const auto growth_of = [&](i64 r) FP_INLINE {
    return Growth{r, args.old_lens[r], args.new_lens[r], args.window_starts.address ? args.window_starts[r] : 0};
  };
  take(args.call, pool, args.demand, [&]() FP_INLINE {
    return grow_rows<false>(pool, lasts, args.num_rows, growth_of, args.demand, pointer_to<i64>(args.out));
  });
}
FP_KERNEL(append, AppendArgs)

}  // namespace fusedpool
