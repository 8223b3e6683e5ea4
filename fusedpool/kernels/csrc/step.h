#pragma once
#include "decode.h"
#include "evict.h"
#include "release.h"

namespace fusedpool {

// `table` comes by value: by reference, hipRTC gives this kernel scratch memory on gfx942.
FP_FN void step(const RowsCall& call, i64 evict_stamp, i64 decode_stamp, Lengths lengths, Table table,
                const Batch& released, const Batch& evicted, const Batch& decoded, i64* out, i64* window_out) {
  for (i64 r = thread_index(); r < lengths.num_rows; r += kThreads) {
    lengths.grown[r] = lengths.old[r] + 1;
    lengths.grown_original[r] = i32(lengths.old_original[r] + 1);
  }
  if (released.num_pages) release({kWhole, call.pool, call.stamp}, table, released);
  barrier();
  if (evicted.num_pages) evict({kWhole, call.pool, evict_stamp}, table, evicted);
  barrier();
  if (decoded.num_rows) decode({{kWhole, call.pool, decode_stamp}, call.claims}, table, decoded, out);
  const i64* mapping = call.pool->has_peers() ? call.pool->mapping : nullptr;
  const i64 num_rows = mapping ? decoded.num_rows : 0;
  for (i64 index = thread_index(); index < num_rows; index += kThreads) window_out[index] = mapping[out[index]];
}

}  // namespace fusedpool
