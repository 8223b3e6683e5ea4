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

// For a serial block: the same as `grow_rows`, in a loop a row. It writes nothing unless the pages are granted.
template <class GrowthOf>
FP_FN Grant skim_decode(const Pool& pool, const Table& table, GrowthOf growth_of, Demand demand, i64* out) {
  const PageSize paging = pool.paging;
  i64 tokens = 0, pages = 0;
  for (i64 r = 0; r < demand.num_tokens; ++r) {
    const Growth growth = growth_of(r);
    if (FP_UNLIKELY(!table.covers(growth.row, growth.old_len, growth.new_len))) continue;
    tokens += 1;
    pages += paging.floor(growth.old_len) * paging.size == growth.old_len;
  }
  const Grant grant = decide(pool, demand, tokens == demand.num_tokens && pages == demand.num_pages);
  for (i64 r = 0, rank = 0; grant.granted() && r < tokens; ++r) {
    const Growth growth = growth_of(r);
    const i64 offset = growth.old_len - paging.floor(growth.old_len) * paging.size;
    i64 page, peer = 0;
    if (offset) {
      page = continued_page(pool, r, *pointer_to<i32>(table.cell(growth.row, growth.old_len - 1)), peer);
    } else {
      page = pool.main.at(grant.start + rank);
      if (pool.has_peer()) peer = pool.peer.at(grant.peer_start + rank);
      ++rank;
    }
    const i64 slot = page ? page * paging.size + offset : 0;
    *pointer_to<i32>(table.cell(growth.row, growth.old_len)) = i32(out[r] = slot);
    if (peer) pool.mapping[slot] = peer * paging.size + offset;
  }
  return grant;
}

// Grow each row by one token, to its new length.
FP_FN void decode(const DecodeArgs& args) {
  const Pool pool = args.call.open();
  const auto growth_of = [&](i64 r) FP_INLINE {
    const i64 new_len = greater(args.new_lens[r], 0);
    return Growth{args.rows[r], new_len - 1, new_len, 0};
  };
  take(args.call, pool, args.demand, [&]() FP_INLINE {
    i64* out = pointer_to<i64>(args.out);
    if constexpr (kSerial) {
      if (const Grant grant = skim_decode(pool, args.table, growth_of, args.demand, out); grant.granted()) return grant;
    }
    return grow_rows<true>(pool, args.table, args.demand.num_tokens, growth_of, args.demand, out);
  });
}
FP_KERNEL(decode, DecodeArgs)

}  // namespace fusedpool
