#pragma once
#include "decode.h"
#include "evict.h"
#include "release.h"

namespace fusedpool {

struct StepArgs {
  i64 phase, pool, release_stamp, evict_stamp, decode_stamp;
  Table table;
  i64 columns;  // int32: the rows, starts and ends to release, the same to evict, the rows and lengths to decode
  i64 num_released, released_pages, num_evicted, evicted_pages, num_tokens, num_pages;
  i64 out, window_out;  // [num_tokens] int64; the second is written only where there is a window side
};

// Release, evict, decode and translate, one after another in one block.
FP_FN void step(const StepArgs& args) {
  i64 next = args.columns;
  const auto column = [&](i64 count) FP_INLINE {
    next += count * sizeof(i32);
    return Index{next - count * i64(sizeof(i32)), sizeof(i32)};
  };
  const auto ranges = [&](i64 stamp, i64 count, i64 pages) FP_INLINE {
    return RangeArgs{{kWhole, args.pool, stamp}, args.table, column(count), column(count), column(count), count, pages};
  };
  const RangeArgs released = ranges(args.release_stamp, args.num_released, args.released_pages);
  if (args.released_pages) release(released);
  barrier();
  const RangeArgs evicted = ranges(args.evict_stamp, args.num_evicted, args.evicted_pages);
  if (args.evicted_pages) evict(evicted);
  barrier();
  const Call call{kWhole, args.pool, args.decode_stamp};
  const Pool pool = call.open();
  const Demand demand{args.num_tokens, args.num_pages, pool.has_peer() ? args.num_pages : 0};
  if (args.num_tokens) decode({call, args.table, column(args.num_tokens), column(args.num_tokens), demand, args.out});
  for (i64 index = thread_index(); pool.has_peer() && index < args.num_tokens; index += kThreads) {
    pointer_to<i64>(args.window_out)[index] = pool.mapping[pointer_to<const i64>(args.out)[index]];
  }
}
FP_KERNEL(step, StepArgs)

}  // namespace fusedpool
