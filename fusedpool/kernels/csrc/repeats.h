// The check on rows that only the device has seen. If one comes twice, the call goes on as if none existed.
#pragma once
#include "arguments.h"

#ifdef FP_SERIAL
#include "cpu/repeats.h"
#else
namespace fusedpool {

// Collective: whether two items have the same `key_of(r)`, which is negative where there is no such row.
//
// Each item claims its key, and the lowest wins whichever block comes first. So every block of kFill finds the same
// answer. They leave the claims, which the first block of kCommit reads again and drops.
template <class KeyOf>
FP_FN bool has_repeats(const RowsCall& call, i64 count, KeyOf key_of) {
  i32* const claims = call.claims;
  if (!claims || count < 2 || (call.phase == kCommit && block_index())) return false;
  for (i64 r = thread_index(); r < count; r += kThreads) {
    if (const i64 key = key_of(r); key >= 0) atomic_min(claims + key, i32(r));
  }
  barrier();
  const bool drops = call.phase != kFill;
  i64 losers = 0;
  for (i64 r = thread_index(); r < count; r += kThreads) {
    const i64 key = key_of(r);
    if (key < 0) continue;
    const bool won = load_relaxed(claims + key) == r;
    if (won && drops) store_relaxed(claims + key, kUnclaimed);
    losers += !won;
  }
  return block_sum(losers) != 0;
}

}  // namespace fusedpool
#endif

namespace fusedpool {

// Collective: `table`, or one with no rows if `rows` name one twice.
FP_FN Table unless_repeated(const RowsCall& call, Table table, Index rows, i64 count) {
  const auto key_of = [&](i64 r) FP_INLINE { return u64(rows[r]) < u64(table.num_rows) ? rows[r] : -1; };
  if (FP_UNLIKELY(has_repeats(call, count, key_of))) table.num_rows = 0;
  return table;
}

}  // namespace fusedpool
