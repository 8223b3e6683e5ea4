// Checks one batch's host arguments, and counts what it takes or frees.
#pragma once
#include "sequence.h"  // first, for Python.h

namespace fusedpool {

enum Verb : i64 { kExtend, kDecode, kRelease, kEvict, kAppend };
enum ColumnName { kRows, kStarts, kEnds, kWindowStarts, kMostColumns };

#define FP_NAMES(name) {name, name "_device"}
constexpr const char* kNames[][kMostColumns][2] = {  // of each column, and of its device copy
    {FP_NAMES("rows"), FP_NAMES("old_lens"), FP_NAMES("new_lens"), FP_NAMES("window_starts")},
    {FP_NAMES("rows"), {}, FP_NAMES("new_lens")},
    {FP_NAMES("rows"), FP_NAMES("starts"), FP_NAMES("ends"), FP_NAMES("evicted")},
    {FP_NAMES("rows"), FP_NAMES("starts"), FP_NAMES("ends")},
    {{"last_slots", "last_slots"}, FP_NAMES("old_lens"), FP_NAMES("new_lens"), FP_NAMES("window_starts")}};
constexpr int kNumColumns[] = {4, 2, 4, 3, 4};  // of each verb

class Plan {
 public:
  i64 verb = kEvict;
  Batch batch{};
  Column columns[kMostColumns];  // each is empty unless the host has it

  // `part` is a verb, a host sequence for each of the verb's columns, and then their device copies. Any that it leaves
  // off its end are None.
  void read(PyObject* part, const Device& device, const Table& table, i64 page_size, bool windowed) {
    verb = read_word(PyTuple_GET_ITEM(part, 0));
    const auto item = [&](int k) { return k < PyTuple_GET_SIZE(part) ? PyTuple_GET_ITEM(part, k) : Py_None; };
    const auto& names = kNames[verb];
    const char* first_name = nullptr;
    PyObject* copies[kMostColumns] = {};
    for (int field = 0, next = 1; field < kMostColumns; ++field) {
      const char* name = names[field][0];
      if (!name || (field == kWindowStarts && !windowed)) continue;
      PyObject *const host = item(next), *const copy = item(next + kNumColumns[verb]);
      ++next;
      if (copy != Py_None || (verb == kAppend && field == kRows)) copies[field] = copy;
      if (host == Py_None && field == kWindowStarts && copies[field]) {
        raise(PyExc_ValueError, "%s needs %s, its host copy", names[field][1], name);
      }
      if (host == Py_None && (field == kWindowStarts || (field == kRows && copies[field]))) continue;
      columns[field] = read_sequence(name, host);
      const i64 size = columns[field].size();
      if (!first_name) first_name = name, batch.num_rows = size;
      if (size != batch.num_rows) {
        raise(PyExc_ValueError, "%s has %lld entries, but %s has %lld", name, size, first_name, batch.num_rows);
      }
      packs_[field] = !copies[field] && !(verb == kRelease && field == kWindowStarts);  // Only the host needs `evicted`.
    }

    const bool allocates = verb != kRelease && verb != kEvict;
    if (allocates || find_outside(columns[kRows], 0, table.num_rows - 1) >= 0) {
      check_rows(columns[kRows], table.num_rows, allocates);
    }
    for (int field = kStarts; field < kMostColumns; ++field) {
      const i64 least = verb == kDecode, k = find_outside(columns[field], least, table.width);
      if (k < 0) continue;
      const char* name = names[field][0];
      const i64 value = columns[field][k];
      if (value < least) raise(PyExc_ValueError, "%s[%lld] is %lld, but must be at least %lld", name, k, value, least);
      raise(PyExc_ValueError, "%s[%lld] is %lld, past the table's width of %lld", name, k, value, table.width);
    }
    // All in 32 bits, so that the shift vectorises and the division is the short kind.
    if (page_size & (page_size - 1)) {
      add_up(page_size, [size = unsigned(page_size)](unsigned tokens) { return tokens / size; });
    } else {
      add_up(page_size, [shift = __builtin_ctzll(page_size)](unsigned tokens) { return tokens >> shift; });
    }
    batch.num_peers *= windowed;
    num_items_ = allocates ? batch.num_tokens : batch.num_pages;
    if (num_items_ > kMaxItems) {
      raise(PyExc_ValueError, "the batch covers %lld %s; the limit is %lld", num_items_, allocates ? "tokens" : "pages", kMaxItems);
    }
    for (int field = 0; field < kMostColumns; ++field) {
      if (copies[field]) index(field) = read_copy(names[field][1], copies[field], device, batch.num_rows);
    }
  }

  // Call `visit(its Index, its values)` for each column that a launch would need and the device lacks.
  template <class Visit>
  void each_to_upload(Visit visit) {
    for (int field = 0; num_items_ && field < kMostColumns; ++field) {
      if (packs_[field]) visit(index(field), columns[field]);
    }
  }

 private:
  Index& index(int field) { return *std::data({&batch.rows, &batch.starts, &batch.ends, &batch.window_starts})[field]; }

  template <class PagesIn>
  void add_up(i64 page_size, PagesIn pages_in) {
    // A decode's starts are its ends, less one.
    const Column &ends = columns[kEnds], &starts = verb == kDecode ? ends : columns[kStarts], &window = columns[kWindowStarts];
    const unsigned rounding = verb == kEvict ? 0 : page_size - 1, back = verb == kDecode;
    i64 tokens = 0, pages = 0, peers = 0, signs = 0;
    for (size_t k = 0; k < ends.size(); ++k) {
      signs |= ends[k] - starts[k];
      tokens += ends[k] - starts[k] + back;
      pages += pages_in(ends[k] + rounding) - pages_in(starts[k] - back + rounding);
    }
    for (size_t k = 0; signs < 0; ++k) {
      if (starts[k] <= ends[k]) continue;
      raise(PyExc_ValueError, "%s[%zu] is %lld, past %s[%zu], which is %lld", kNames[verb][kStarts][0], k, starts[k],
            kNames[verb][kEnds][0], k, ends[k]);
    }
    for (size_t k = 0; k < window.size(); ++k) {
      peers += greater(pages_in(ends[k] + rounding) - greater(pages_in(starts[k] + rounding), pages_in(window[k])), 0);
    }
    batch.num_tokens = tokens, batch.num_pages = pages, batch.num_peers = window.empty() ? pages : peers;
  }

  bool packs_[kMostColumns] = {};
  i64 num_items_ = 0;
};

}  // namespace fusedpool
