// repeats.h's check for one thread, in one pass.
#pragma once
#include "../arguments.h"

namespace fusedpool {

// Claims are never dropped here: an earlier item's counts only if that item has the same key in this call.
template <class KeyOf>
FP_FN bool has_repeats(const RowsCall& call, i64 count, KeyOf key_of) {
  i32* const claims = call.claims;
  for (i64 r = 0; claims && r < count; ++r) {
    const i64 key = key_of(r);
    if (FP_UNLIKELY(key < 0)) continue;
    if (FP_UNLIKELY(claims[key] < r && key_of(claims[key]) == key)) return true;
    claims[key] = i32(r);
  }
  return false;
}

}  // namespace fusedpool
