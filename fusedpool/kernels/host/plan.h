// Checks a batch's host arguments, counts what it takes or frees, and packs it for one upload.
#pragma once
#include "sequence.h"  // first, for Python.h

#include <numeric>

#include "../csrc/pool.h"

namespace fusedpool {

constexpr i64 kMaxItems = (1 << 28) - 1;  // An item's index must fit in a claim and in a fault key.

enum Verb : i64 { kExtend, kDecode, kRelease, kEvict, kAppend };
using Column = std::vector<i64>;

inline bool check_rows(const Column& rows, i64 max_rows) {
  for (size_t k = 0; k < rows.size(); ++k) {
    if (u64(rows[k]) >= u64(max_rows)) {
      return fail(PyExc_ValueError, "rows[%zu] is %lld, but there are %lld rows", k, rows[k], max_rows);
    }
  }
  return true;
}

// Keep each row's first occurrence, and return the first row that had another, or -1.
inline i64 drop_repeats(Column& rows) {
  size_t size = 16, kept = 0;
  while (size < 4 * rows.size()) size *= 2;
  std::vector<i32> seen(size, -1);  // A hash set, so that the cost follows the batch and not the table.
  i64 repeated = -1;
  for (const i64 row : rows) {
    size_t place = (u64(row) * 0x9e3779b97f4a7c15u) >> 32 & (size - 1);
    while (seen[place] >= 0 && seen[place] != row) place = (place + 1) & (size - 1);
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

  i64 tokens = 0, pages = 0, peers = 0;
  for (size_t k = 0; k < columns[0].size(); ++k) {
    for (int c = 1; c < num_columns; ++c) {
      const i64 value = columns[c][k], least = verb == kDecode;
      if (value < least) {
        return PyErr_Format(PyExc_ValueError, "%s[%zu] is %lld, but must be at least %lld", names[c], k, value, least);
      }
      if (value > width) {
        return PyErr_Format(PyExc_ValueError, "%s[%zu] is %lld, past the table's width of %lld", names[c], k, value, width);
      }
    }
    const i64 end = columns[last][k], start = verb == kDecode ? end - 1 : columns[1][k];
    if (start > end) {
      return PyErr_Format(PyExc_ValueError, "%s[%zu] is %lld, past %s[%zu], which is %lld", names[1], k, start, names[2],
                          k, end);
    }
    const i64 first_page = verb == kEvict ? paging.floor(start) : paging.ceil(start);
    const i64 end_page = verb == kEvict ? paging.floor(end) : paging.ceil(end);
    tokens += end - start;
    pages += end_page - first_page;
    peers += greater(end_page - greater(first_page, has_window ? paging.floor(columns[3][k]) : 0), 0);
  }
  if (const i64 items = allocates ? tokens : pages; items > kMaxItems) {
    return PyErr_Format(PyExc_ValueError, "the batch covers %lld %s; the limit is %lld", items,
                        allocates ? "tokens" : "pages", kMaxItems);
  }
  // Only the host needs `evicted`.
  PyObject* packed = pack_columns(columns, verb == kRelease ? 3 : num_columns);
  return packed ? Py_BuildValue("NnLLL", packed, Py_ssize_t(columns[0].size()), tokens, pages, peers) : nullptr;
}

// State rows, packed. Unless `distinct`, a row may be named twice, and is packed once.
inline PyObject* plan_rows(PyObject* sequence, i64 max_rows, bool distinct) {
  Column rows;
  if (!read_sequence(sequence, "rows", rows) || !check_rows(rows, max_rows)) return nullptr;
  const size_t named = rows.size();
  if (distinct && !check_distinct(rows)) return nullptr;
  if (!distinct) drop_repeats(rows);
  PyObject* packed = pack_columns(&rows, 1);
  return packed ? Py_BuildValue("Nn", packed, Py_ssize_t(named)) : nullptr;
}

}  // namespace fusedpool
