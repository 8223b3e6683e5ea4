// Checks a batch's host arguments, counts what it takes or frees, and packs it for one upload.
#pragma once
#include "sequence.h"  // first, for Python.h

#include <numeric>

namespace fusedpool {

enum Verb : i64 { kExtend, kDecode, kRelease, kEvict, kAppend };

// The place of the first value outside [least, most], or -1.
inline i64 find_outside(const Column& values, i32 least, i32 most) {
  unsigned signs = 0;  // A first pass with no branch, which vectorises.
  for (const unsigned value : values) signs |= (value - least) | (most - value);
  for (i64 k = 0; signs >> 31 && k < values.size(); ++k) {
    if (values[k] < least || values[k] > most) return k;
  }
  return -1;
}

inline bool check_rows(const Column& rows, i64 max_rows) {
  const i64 k = find_outside(rows, 0, max_rows - 1);
  return k < 0 || fail(PyExc_ValueError, "rows[%lld] is %lld, but there are %lld rows", k, rows.given(k), max_rows);
}

// A quick look for repeats, where the table is small enough for a byte a row.
inline bool surely_distinct(const Column& rows, i64 max_rows) {
  bool seen[1 << 14], repeats = false;
  if (max_rows > lesser(sizeof seen, 256 * rows.size())) return rows.size() < 2;
  std::memset(seen, 0, max_rows);
  for (const i32 row : rows) {
    repeats |= seen[row];
    seen[row] = true;
  }
  return !repeats;
}

// Keep each row's first occurrence, and return the first row that had another, or -1.
inline i64 drop_repeats(Column& rows, i64 max_rows) {
  if (surely_distinct(rows, max_rows)) return -1;
  i64 size = 16, kept = 0, repeated = -1;
  while (size < 2 * rows.size()) size *= 2;
  std::vector<i32> seen(size, -1);  // A hash set, so that the cost follows the batch and not the table.
  for (const i64 row : rows) {
    // Nearby rows never collide, and the odd stride scatters those that do.
    i64 place = row & (size - 1);
    while (seen[place] >= 0 && seen[place] != row) place = (place + (row * 0x9e3779b1 >> 16 | 1)) & (size - 1);
    if (seen[place] < 0) {
      rows.set(kept++, seen[place] = i32(row));
    } else if (repeated < 0) {
      repeated = row;
    }
  }
  rows.truncate(kept);
  return repeated;
}

inline bool check_distinct(Column& rows, i64 max_rows) {
  const i64 repeated = drop_repeats(rows, max_rows);
  return repeated < 0 || fail(PyExc_ValueError, "row %lld is named twice", repeated);
}

// What a batch is checked against.
struct Bounds {
  PageSize paging;
  i64 max_rows, width;
};

// One verb's checked columns, and the host's count of what they take or free.
class Plan {
 public:
  i64 num_tokens = 0, num_pages = 0, num_peers = 0;

  // `sequences` are the rows, the bounds (one for decode, else two), and then a window bound or None.
  // An append has no rows, and passes its old lengths in their place.
  bool read(Verb verb, const Bounds& bounds, PyObject* const* sequences) {
    static const char* const kNames[][4] = {{"rows", "old_lens", "new_lens", "window_starts"},
                                            {"rows", "new_lens"},
                                            {"rows", "starts", "ends", "evicted"},
                                            {"rows", "starts", "ends", ""},
                                            {"old_lens", "old_lens", "new_lens", "window_starts"}};
    const char* const* names = kNames[verb];
    const bool has_window = verb != kDecode && sequences[3] != Py_None;
    const int num_columns = verb == kDecode ? 2 : 3 + has_window;
    num_packed_ = verb == kRelease ? 3 : num_columns;  // Only the host needs `evicted`.
    for (int c = 0; c < num_columns; ++c) {
      if (!read_sequence(sequences[c], names[c], columns_[c])) return false;
      if (columns_[c].size() != num_rows()) {
        return fail(PyExc_ValueError, "%s has %lld entries, but %s has %lld", names[c], columns_[c].size(), names[0],
                    num_rows());
      }
    }
    const bool allocates = verb != kRelease && verb != kEvict;
    if (verb == kAppend) {
      std::iota(columns_[0].begin(), columns_[0].end(), 0);
    } else if (!check_rows(columns_[0], bounds.max_rows) || (allocates && !check_distinct(columns_[0], bounds.max_rows))) {
      return false;
    }
    for (int c = 1; c < num_columns; ++c) {
      const i64 least = verb == kDecode, k = find_outside(columns_[c], least, bounds.width);
      if (k < 0) continue;
      const i64 value = columns_[c].given(k);
      return value < least ? fail(PyExc_ValueError, "%s[%lld] is %lld, but must be at least %lld", names[c], k, value, least)
                           : fail(PyExc_ValueError, "%s[%lld] is %lld, past the table's width of %lld", names[c], k, value,
                                  bounds.width);
    }
    const Column &starts = columns_[1], &ends = columns_[verb == kDecode ? 1 : 2];
    for (i64 k = 0, backwards = add_up(verb, bounds.paging, starts, ends, has_window); backwards; ++k) {
      if (starts[k] <= ends[k]) continue;
      return fail(PyExc_ValueError, "%s[%lld] is %d, past %s[%lld], which is %d", names[1], k, starts[k], names[2], k, ends[k]);
    }
    const i64 items = allocates ? num_tokens : num_pages;
    return items <= kMaxItems || fail(PyExc_ValueError, "the batch covers %lld %s; the limit is %lld", items,
                                      allocates ? "tokens" : "pages", kMaxItems);
  }

  i64 num_rows() const { return columns_[0].size(); }
  i64 num_bytes() const { return num_packed_ * num_rows() * sizeof(i32); }

  // Write the columns end to end, and return where they stop.
  char* pack(char* out) const {
    const i64 each = num_rows() * sizeof(i32);
    for (int c = 0; c < num_packed_; ++c) std::memcpy(out + c * each, columns_[c].begin(), each);
    return out + num_bytes();
  }

 private:
  // Count, and return whether some start is past its end. A decode's `starts` are its ends, less one.
  bool add_up(Verb verb, PageSize paging, const Column& starts, const Column& ends, bool has_window) {
    const unsigned rounding = verb == kEvict ? 0 : paging.size - 1, back = verb == kDecode;
    const auto add = [&](auto pages_in) {
      u64 tokens = 0, pages = 0, peers = 0;
      i32 signs = 0;
      for (i64 k = 0; k < ends.size(); ++k) {
        signs |= ends[k] - starts[k];
        tokens += ends[k] - starts[k] + back;
        pages += pages_in(ends[k] + rounding) - pages_in(starts[k] - back + rounding);
      }
      for (i64 k = 0; has_window && k < ends.size(); ++k) {
        const i32 start = pages_in(starts[k] + rounding), kept = pages_in(columns_[3][k]), end = pages_in(ends[k] + rounding);
        const i32 first = start > kept ? start : kept;
        peers += unsigned(end > first ? end - first : 0);
      }
      num_tokens = tokens;
      num_pages = pages;
      num_peers = has_window ? peers : pages;
      return signs < 0;
    };
    // All in 32 bits, so that the shift vectorises and the division is the short kind.
    if (paging.shift >= 0) return add([shift = int(paging.shift)](unsigned tokens) { return tokens >> shift; });
    return add([size = unsigned(paging.size)](unsigned tokens) { return tokens / size; });
  }

  Column columns_[4];
  int num_packed_ = 0;
};

// The columns of these plans, end to end.
template <class... Plans>
PyObject* pack_plans(const Plans&... plans) {
  PyObject* packed = PyBytes_FromStringAndSize(nullptr, (plans.num_bytes() + ...));
  char* out = packed ? PyBytes_AS_STRING(packed) : nullptr;
  if (packed) ((out = plans.pack(out)), ...);
  return packed;
}

}  // namespace fusedpool
