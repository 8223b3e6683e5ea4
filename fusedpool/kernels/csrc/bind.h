#pragma once
#include "bands.h"
#include "repeats.h"

namespace fusedpool {

constexpr i64 kZeroedAtOnce = kThreads > 1 ? 8 * kThreads : 1 << 20;  // words

FP_FN void zero_pages(const Placement& placement, i64 num_pages, i64* memory) {
  const i64 words = placement.page_words, parts = (words + kZeroedAtOnce - 1) / kZeroedAtOnce;
  for (i64 task = block_index(); task < num_pages * parts; task += num_blocks()) {
    const i64 page = placement[task / parts], begin = task % parts * kZeroedAtOnce;
    const i64 end = page ? lesser(begin + kZeroedAtOnce, words) : 0;
    for (i64 word = begin + thread_index(); word < end; word += kThreads) memory[page * words + word] = 0;
  }
}

// A faulty free leaves padding in the free lists. It is bound to its partner, which is then neither free nor unbound.
FP_FN void bind_pages(const Pool& pool, const Placement& placement, Index ids, i64 num_pages) {
  for (i64 nth = thread_index(); placement.band.num_virtual && nth < num_pages; nth += kThreads) {
    const i64 id = placement.band.virtual_or_padding(ids[nth]), page = placement[nth];
    if (id) store_relaxed(placement.band.to_physical + id, page);
    if (page) store_relaxed(placement.band.to_virtual + page, id);
    if (FP_UNLIKELY(!id || !page)) pool.report(0, kExhausted, 0);
  }
}

FP_FN void grow_rows(const Pool& pool, const Band& band, Index ids, i64 num_pages, const Table& table, Index rows,
                     Index lens, i64 num_rows, i64 page_size, i64* out) {
  i64 taken = 0;
  for (i64 r = thread_index(); r - thread_index() < num_rows; r += kThreads) {
    const i64 row = r < num_rows ? rows[r] : -1, length = r < num_rows ? lens[r] : 0;
    const bool sound = length < table.width && table.covers(row, length, length);
    const i64 offset = sound ? length % page_size : 0;
    const Scan scan = block_scan(sound && !offset);
    i64 id = 0;
    if (sound && length) {
      id = greater(*pointer_to<const i32>(table.cell(row, length - 1)), 0) / page_size;
      if (FP_UNLIKELY(!band.page_of(id))) {
        pool.report(r, kNotHeld, id);
        id = 0;
      }
    }
    if (sound && !offset) id = taken + scan.before < num_pages ? band.virtual_or_padding(ids[taken + scan.before]) : 0;
    taken += scan.total;
    const i64 slot = id ? id * page_size + offset : 0;
    if (sound) store_relaxed(pointer_to<i32>(table.cell(row, length)), i32(slot));
    if (r < num_rows) out[r] = slot;
    if (FP_UNLIKELY(r < num_rows && !sound)) pool.report(0, kBadCopy, 0);
  }
  if (num_rows && taken != num_pages) pool.report(0, kBadCopy, 0);
}

// Every block zeroes, which needs nothing that another writes. The first does all the rest.
FP_FN void bind(const RowsCall& call, Index ids, i64 num_pages, const Placement& owner, const Placement& window, i64* memory,
                const Table& table, Index rows, Index lens, i64 num_rows, i64 page_size, i64* out, const i64* entries,
                i64 num_entries) {
  zero_pages(owner, num_pages, memory);
  zero_pages(window, num_pages, memory);
  if (block_index()) return;
  const Pool& pool = *call.pool;
  grow_rows(pool, owner.band, ids, num_pages, unless_repeated(call, table, rows, num_rows), rows, lens, num_rows, page_size, out);
  barrier();  // A row's last page is looked up before anything is bound.
  bind_pages(pool, owner, ids, num_pages);
  bind_pages(pool, window, ids, num_pages);
  for (i64 k = thread_index(); k < 2 * num_entries; k += kThreads) {
    *pointer_to<i64>(entries[k]) = owner.band.virtual_or_padding(ids[k / 2]);
  }
  barrier();
  if (is_leader()) pool.publish_fault(call.stamp);
}

}  // namespace fusedpool
