#pragma once
#include "take.h"

namespace fusedpool {

FP_FN void alloc(const Call& call, i64 num_tokens, i64 num_pages, i64 num_peers, i64* out) {
  const auto growth_of = [&](i64) FP_INLINE { return Growth{0, 0, num_tokens, 0}; };
  grow_rows<false>(call, Table{0, 0, 0, 1, num_tokens}, 1, growth_of, {num_tokens, num_pages, num_peers}, out);
}

}  // namespace fusedpool
