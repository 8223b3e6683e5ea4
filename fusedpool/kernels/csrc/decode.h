#pragma once
#include "take.h"

namespace fusedpool {

struct DecodeArgs {
  Call call;
  Table table;
  Index rows, new_lens;  // [num_tokens]
  Demand demand;
  i64 out;  // [num_tokens] int64
};

// Grow each row by one token, to its new length.
FP_FN void decode(const DecodeArgs& args) {
  const Pool pool = args.call.open();
  const auto growth_of = [&](i64 r) FP_INLINE {
    const i64 new_len = greater(args.new_lens[r], 0);
    return Growth{args.rows[r], new_len - 1, new_len, 0};
  };
  take(args.call, pool, args.demand, [&]() FP_INLINE {
    return grow_rows<true>(pool, args.table, args.demand.num_tokens, growth_of, args.demand, pointer_to<i64>(args.out));
  });
}
FP_KERNEL(decode, DecodeArgs)

}  // namespace fusedpool
