// Checks a batch's host arguments, counts what it takes or frees, and packs it for one upload.
#pragma once
#include "sequence.h"  // first, for Python.h

#include <numeric>

#include "../csrc/pool.h"

namespace fusedpool {

constexpr i64 kMaxItems = (1 << 28) - 1;  // An item's index must fit in a claim and in a fault key.

enum Verb : i64 { kExtend, kDecode, kRelease, kEvict, kAppend };
using Column = std::vector<i64>;

// The place of the first value outside [least, most], or -1.
inline i64 find_outside(const Column& values, i64 least, i64 most) {
  u64 signs = 0;  // A first pass with no branch, which vectorises.
  for (const i64 value : values) signs |= u64(value) | (u64(value) - least) | (most - u64(value));
  for (size_t k = 0; signs >> 63 && k < values.size(); ++k) {
    if (values[k] < least || values[k] > most) return k;
  }
  return -1;
}

inline bool check_rows(const Column& rows, i64 max_rows) {
  const i64 k = find_outside(rows, 0, max_rows - 1);
  return k < 0 || fail(PyExc_ValueError, "rows[%lld] is %lld, but there are %lld rows", k, rows[k], max_rows);
}

// Keep each row's first occurrence, and return the first row that had another, or -1.
inline i64 drop_repeats(Column& rows) {
  size_t size = 16, kept = 0;
  while (size < 2 * rows.size()) size *= 2;
  std::vector<i32> seen(size, -1);  // A hash set, so that the cost follows the batch and not the table.
  i64 repeated = -1;
  for (const i64 row : rows) {
    // Nearby rows never collide, and the odd stride scatters those that do.
    size_t place = row & (size - 1);
    while (seen[place] >= 0 && seen[place] != row) place = (place + (row * 0x9e3779b1 >> 16 | 1)) & (size - 1);
    if (seen[place] < 0) {
      rows[kept++] = seen[place] = i32(row);
    } else if (repeated < 0) {
      repeated = row;
    }
  }
  rows.resize(kept);
  return repeated;
}

inline bool check_distinct(Column& rows) {
  const i64 repeated = drop_repeats(rows);
  return repeated < 0 || fail(PyExc_ValueError, "row %lld is named twice", repeated);
}

// The columns end to end, as int32.
inline PyObject* pack_columns(const Column* columns, int num_columns) {
  PyObject* packed = PyBytes_FromStringAndSize(nullptr, columns[0].size() * num_columns * sizeof(i32));
  if (!packed) return nullptr;
  i32* word = reinterpret_cast<i32*>(PyBytes_AS_STRING(packed));
  for (int c = 0; c < num_columns; ++c) {
    for (const i64 value : columns[c]) *word++ = i32(value);
  }
  return packed;
}

struct Totals {
  i64 tokens, pages, peers;
  i64 signs;  // negative if some start is past its end
};

inline Totals add_up(Verb verb, PageSize paging, const Column& starts, const Column& ends, const i64* window_starts) {
  const i64 rounding = verb == kEvict ? 0 : paging.size - 1, back = verb == kDecode;
  const auto add = [&](auto pages_in) {
    Totals totals{};
    for (size_t k = 0; k < ends.size(); ++k) {
      totals.signs |= ends[k] - starts[k];
      totals.tokens += ends[k] - starts[k] + back;
      totals.pages += pages_in(ends[k] + rounding) - pages_in(starts[k] - back + rounding);
    }
    totals.peers = window_starts ? 0 : totals.pages;
    for (size_t k = 0; window_starts && k < ends.size(); ++k) {
      const i64 first = greater(pages_in(starts[k] + rounding), pages_in(window_starts[k]));
      totals.peers += greater(pages_in(ends[k] + rounding) - first, 0);
    }
    return totals;
  };
  // Both are unsigned, so that the shift vectorises and the division is the short kind.
  if (paging.shift >= 0) return add([=](u64 tokens) { return i64(tokens >> paging.shift); });
  return add([=](u64 tokens) { return i64(unsigned(tokens) / unsigned(paging.size)); });
}

// `sequences` are the rows, the bounds (one for decode, else two), and then a window bound or None.
// An append has no rows, and passes its old lengths in their place.
// Returns (packed, num_rows, num_tokens, num_pages, num_peers).
inline PyObject* plan_batch(Verb verb, PageSize paging, i64 max_rows, i64 width, PyObject* const* sequences) {
  static const char* const kNames[][4] = {{"rows", "old_lens", "new_lens", "window_starts"},
                                          {"rows", "new_lens"},
                                          {"rows", "starts", "ends", "evicted"},
                                          {"rows", "starts", "ends", ""},
                                          {"old_lens", "old_lens", "new_lens", "window_starts"}};
  const char* const* names = kNames[verb];
  const int last = verb == kDecode ? 1 : 2;
  const bool has_window = verb != kDecode && sequences[3] != Py_None;
  const int num_columns = last + 1 + has_window;
  Column columns[4];
  for (int c = 0; c < num_columns; ++c) {
    if (!read_sequence(sequences[c], names[c], columns[c])) return nullptr;
    if (columns[c].size() != columns[0].size()) {
      return PyErr_Format(PyExc_ValueError, "%s has %zu entries, but %s has %zu", names[c], columns[c].size(),
                          names[0], columns[0].size());
    }
  }
  if (verb == kAppend) std::iota(columns[0].begin(), columns[0].end(), 0);
  const bool allocates = verb != kRelease && verb != kEvict;
  if (!check_rows(columns[0], max_rows) || (allocates && !check_distinct(columns[0]))) return nullptr;

  for (int c = 1; c < num_columns; ++c) {
    const i64 least = verb == kDecode, k = find_outside(columns[c], least, width);
    if (k < 0) continue;
    const char* problem = columns[c][k] < least ? "but must be at least" : "past the table's width of";
    return PyErr_Format(PyExc_ValueError, "%s[%lld] is %lld, %s %lld", names[c], k, columns[c][k], problem,
                        columns[c][k] < least ? least : width);
  }
  const Totals totals = add_up(verb, paging, columns[1], columns[last], has_window ? columns[3].data() : nullptr);
  for (size_t k = 0; totals.signs < 0; ++k) {
    if (columns[1][k] <= columns[2][k]) continue;
    return PyErr_Format(PyExc_ValueError, "%s[%zu] is %lld, past %s[%zu], which is %lld", names[1], k, columns[1][k],
                        names[2], k, columns[2][k]);
  }
  if (const i64 items = allocates ? totals.tokens : totals.pages; items > kMaxItems) {
    return PyErr_Format(PyExc_ValueError, "the batch covers %lld %s; the limit is %lld", items,
                        allocates ? "tokens" : "pages", kMaxItems);
  }
  // Only the host needs `evicted`.
  PyObject* packed = pack_columns(columns, verb == kRelease ? 3 : num_columns);
  if (!packed) return nullptr;
  return Py_BuildValue("NnLLL", packed, Py_ssize_t(columns[0].size()), totals.tokens, totals.pages, totals.peers);
}

}  // namespace fusedpool
