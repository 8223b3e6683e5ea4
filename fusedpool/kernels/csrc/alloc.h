#pragma once
#include "take.h"

namespace fusedpool {

FP_FN void alloc(const Call& call, i64 num_tokens, i64 num_pages, i64 num_peers, i64* out) {
  const Pool pool = *call.pool;
  take(call, pool, num_peers, [&]() FP_INLINE {
    const Grant grant = decide(pool, {num_tokens, num_pages, num_peers}, /*agrees=*/true);
    write_fresh(pool, grant, num_tokens, out);
    return grant;
  });
}

}  // namespace fusedpool
