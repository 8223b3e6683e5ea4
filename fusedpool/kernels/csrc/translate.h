#pragma once
#include "arguments.h"

namespace fusedpool {

FP_FN void translate(const i64* mapping, i64 num_slots, Index slots, i64 count, i64* out) {
  const Span share = block_share(count);
  for (i64 index = share.begin + thread_index(); index < share.end; index += kThreads) {
    const i64 slot = slots[index];
    out[index] = slot < 0 ? -1 : slot < num_slots ? mapping[slot] : 0;
  }
}

}  // namespace fusedpool
