#pragma once
#include "take.h"

namespace fusedpool {

struct ExtendArgs {
  Call call;
  Table table;
  Index rows, old_lens, new_lens;  // [num_rows]
  Index window_starts;             // [num_rows], or address 0: fresh pages that end by here get no window peer
  i64 num_rows;
  Demand demand;
  i64 out;  // [num_tokens] int64
};

// Grow each row from its old length to its new one, filling its partial page first.
FP_FN void extend(const ExtendArgs& args) {
  const Pool pool = args.call.open();
  const auto growth_of = [&](i64 r) FP_INLINE {
    const i64 window_start = args.window_starts.address ? args.window_starts[r] : 0;
    return Growth{args.rows[r], args.old_lens[r], args.new_lens[r], window_start};
  };
  take(args.call, pool, args.demand, [&]() FP_INLINE {
    return grow_rows<true>(pool, args.table, args.num_rows, growth_of, args.demand, pointer_to<i64>(args.out));
  });
}
FP_KERNEL(extend, ExtendArgs)

}  // namespace fusedpool
