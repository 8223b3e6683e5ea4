// Checks one batch's host arguments, and counts what it takes or frees.
#pragma once
#include "sequence.h"  // first, for Python.h

namespace fusedpool {

enum Verb : i64 { kExtend, kDecode, kRelease, kEvict, kAppend };
enum Place { kRows, kStarts, kEnds, kWindowStarts, kPlaces };

#define FP_NAMES(name) {name, name "_device"}
constexpr const char* kNames[][kPlaces][2] = {  // of each column, and of its device copy
    {FP_NAMES("rows"), FP_NAMES("old_lens"), FP_NAMES("new_lens"), FP_NAMES("window_starts")},
    {FP_NAMES("rows"), {}, FP_NAMES("new_lens")},
    {FP_NAMES("rows"), FP_NAMES("starts"), FP_NAMES("ends"), FP_NAMES("evicted")},
    {FP_NAMES("rows"), FP_NAMES("starts"), FP_NAMES("ends")},
    {{"last_slots", "last_slots"}, FP_NAMES("old_lens"), FP_NAMES("new_lens"), FP_NAMES("window_starts")}};

class Plan {
 public:
  Batch batch{};

  // `part` is a verb, and then a pair of a host sequence and its device copy for each of the verb's columns.
  void read(PyObject* part, const Device& device, const Table& table, i64 page_size, bool windowed) {
    const i64 verb = read_word(PyTuple_GET_ITEM(part, 0));
    const auto& names = kNames[verb];
    const char* first_name = nullptr;
    PyObject* copies[kPlaces] = {};
    for (int place = 0, next = 1; place < kPlaces && next < PyTuple_GET_SIZE(part); ++place) {
      const char* name = names[place][0];
      if (!name) continue;
      PyObject *pair = PyTuple_GET_ITEM(part, next++), *host = PyTuple_GET_ITEM(pair, 0), *copy = PyTuple_GET_ITEM(pair, 1);
      if (copy != Py_None || (verb == kAppend && place == kRows)) copies[place] = copy;
      if (host == Py_None && place == kWindowStarts && copies[place]) {
        raise(PyExc_ValueError, "%s needs %s, its host copy", names[place][1], name);
      }
      if (host == Py_None && (place == kWindowStarts || (place == kRows && copies[place]))) continue;
      columns_[place] = read_sequence(name, host);
      const i64 size = columns_[place].size();
      if (!first_name) first_name = name, batch.num_rows = size;
      if (size != batch.num_rows) {
        raise(PyExc_ValueError, "%s has %lld entries, but %s has %lld", name, size, first_name, batch.num_rows);
      }
      packs_[place] = !copies[place] && !(verb == kRelease && place == kWindowStarts);  // Only the host needs `evicted`.
    }

    const bool allocates = verb != kRelease && verb != kEvict;
    if (allocates || find_outside(columns_[kRows], 0, table.num_rows - 1) >= 0) {
      check_rows(columns_[kRows], table.num_rows, allocates);
    }
    for (int place = kStarts; place < kPlaces; ++place) {
      const i64 least = verb == kDecode, k = find_outside(columns_[place], least, table.width);
      if (k < 0) continue;
      const char* name = names[place][0];
      const i64 value = columns_[place][k];
      if (value < least) raise(PyExc_ValueError, "%s[%lld] is %lld, but must be at least %lld", name, k, value, least);
      raise(PyExc_ValueError, "%s[%lld] is %lld, past the table's width of %lld", name, k, value, table.width);
    }
    // All in 32 bits, so that the shift vectorises and the division is the short kind.
    if (page_size & (page_size - 1)) {
      add_up(verb, page_size, [size = unsigned(page_size)](unsigned tokens) { return tokens / size; });
    } else {
      add_up(verb, page_size, [shift = __builtin_ctzll(page_size)](unsigned tokens) { return tokens >> shift; });
    }
    batch.num_peers *= windowed;
    num_items_ = allocates ? batch.num_tokens : batch.num_pages;
    if (num_items_ > kMaxItems) {
      raise(PyExc_ValueError, "the batch covers %lld %s; the limit is %lld", num_items_, allocates ? "tokens" : "pages", kMaxItems);
    }
    for (int place = 0; place < kPlaces; ++place) {
      if (copies[place]) index(place) = read_copy(names[place][1], copies[place], device, batch.num_rows);
    }
  }

  // Call `visit(its Index, its values)` for each column that a launch would need and the device lacks.
  template <class Visit>
  void each_to_upload(Visit visit) {
    for (int place = 0; num_items_ && place < kPlaces; ++place) {
      if (packs_[place]) visit(index(place), columns_[place]);
    }
  }

 private:
  Index& index(int place) { return *std::data({&batch.rows, &batch.starts, &batch.ends, &batch.window_starts})[place]; }

  template <class PagesIn>
  void add_up(i64 verb, i64 page_size, PagesIn pages_in) {
    // A decode's starts are its ends, less one.
    const Column &ends = columns_[kEnds], &starts = verb == kDecode ? ends : columns_[kStarts], &window = columns_[kWindowStarts];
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

  Column columns_[kPlaces];
  bool packs_[kPlaces] = {};
  i64 num_items_ = 0;
};

}  // namespace fusedpool
