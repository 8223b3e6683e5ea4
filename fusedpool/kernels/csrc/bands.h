// The tables of SGLang's unified memory. kernels/ops.py declares these types, and says what each word holds.
#pragma once
#include "arguments.h"

namespace fusedpool {

struct Band {
  i64 *to_physical, *to_virtual;
  i64 num_virtual, num_physical;

  // Page 0 pads, and stands in for any page that the band does not have.
  FP_FN i64 virtual_or_padding(i64 id) const { return u64(id) < u64(num_virtual) ? id : 0; }
  FP_FN i64 physical_or_padding(i64 page) const { return u64(page) < u64(num_physical) ? page : 0; }
  FP_FN i64 page_of(i64 id) const { return virtual_or_padding(id) ? physical_or_padding(to_physical[id]) : 0; }
};

struct Placement {
  Band band;
  Index holes;
  i64 num_holes, first, step, page_words;

  FP_FN i64 operator[](i64 nth) const {
    return band.physical_or_padding(nth < num_holes ? holes[nth] : first + (nth - num_holes) * step);
  }
};

struct FreeList {
  const i64* old;
  i64 num_old;
  i64* out;

  FP_FN i64& freed(i64 nth) const { return out[num_old + nth]; }
};

struct Freed {
  Band band;
  i32* claims;
  i64 page_size, num_runs, num_pages;
  FreeList ids, holes;
};

// Visit this thread's part of this block's share of `count` items.
template <class Visit>
FP_FN void each_shared(i64 count, Visit visit) {
  const Span share = block_share(count);
  for (i64 index = share.begin + thread_index(); index < share.end; index += kThreads) visit(index);
}

}  // namespace fusedpool
