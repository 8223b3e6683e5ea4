// The types that operations take. kernels/ops.py declares them, and says what each word holds.
#pragma once
#include "pool.h"

namespace fusedpool {

constexpr i64 kWhole = 0;  // The phase in which one block does all of an operation.

enum TakePhase : i64 { kFill = 1, kCommit };

struct Call {
  i64 phase;
  const Pool* pool;
  i64 stamp;

  FP_FN bool runs(i64 wanted) const { return phase == kWhole || phase == wanted; }
};

struct RowsCall : Call {
  i32* claims;
};

// Strides are multiples of 4 bytes, which leaves bit 0 to say "int64".
struct Index {
  i64 address, stride;

  FP_FN i64 operator[](i64 position) const {
    const i64 element = address + position * (stride & ~1LL);
    return stride & 1 ? *pointer_to<const i64>(element) : *pointer_to<const i32>(element);
  }
};

struct Table {
  i64 address, row_stride, column_stride, num_rows, width;

  FP_FN i64 cell(i64 row, i64 column) const { return address + row * row_stride + column * column_stride; }
  // The host has checked its own copy of the bounds; this keeps a device copy that differs inside the table.
  FP_FN bool covers(i64 row, i64 start, i64 end) const {
    return u64(row) < u64(num_rows) && 0 <= start && start <= end && end <= width;
  }
};

struct Batch {
  Index rows, starts, ends, window_starts;
  i64 num_rows, num_tokens, num_pages, num_peers;

  FP_FN i64 window_start(i64 r) const { return window_starts.address ? window_starts[r] : 0; }
};

struct Prefixes {
  Index addresses;
  i64 num_tokens;
};

struct Lengths {
  Index old, old_original;
  i64* grown;
  i32* grown_original;
  i64 num_rows;
};

struct Segments {
  Index first;
  i64 first_count;
  const i64* others;
  i64 num_segments, num_pages;
};

struct Entries {
  i64* slots;
  i32* working;
  i64 max_rows;
  Index rows, columns;
  i64 num_items;

  // Where the entry that item `r` names lies in `slots`, or -1 if it names none.
  FP_FN i64 cell(i64 r) const {
    if (r >= num_items) return -1;
    const i64 row = rows[r], column = columns[r];
    return u64(row) < u64(max_rows) && u64(column) < 3 ? 3 * row + column : -1;
  }
  FP_FN i64 no_slot() const { return working ? 0 : -1; }  // what an empty entry holds
};

struct Buffer {
  i64 address, num_slots, slot_stride, num_lines, line_stride, line_length, element_stride, element_size;
  i64 marker, marker_stride;
};

}  // namespace fusedpool
