#pragma once
#include "runs.h"

namespace fusedpool {

struct TranslateArgs {
  i64 mapping;  // [num_slots] int64
  i64 num_slots;
  Index slots;  // [count]
  i64 count;
  i64 out;  // [count] int64
};

// Look up window slots: -1 for a negative slot, and padding for one past the pool.
FP_FN void translate(const TranslateArgs& args) {
  const Span share = block_share(args.count);
  for (i64 index = share.begin + thread_index(); index < share.end; index += kThreads) {
    const i64 slot = args.slots[index];
    pointer_to<i64>(args.out)[index] =
        slot < 0 ? -1 : slot < args.num_slots ? pointer_to<const i64>(args.mapping)[slot] : 0;
  }
}
FP_KERNEL(translate, TranslateArgs)

}  // namespace fusedpool
