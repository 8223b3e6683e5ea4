// The loops of pools/row_ends.py, which says what they are for.
#pragma once
#include "plan.h"  // first, for Python.h

namespace fusedpool {

// Note where each row ends after these parts of a call, of which only the last may be a growth.
inline void note_ends(PyObject* row_ends, PyObject* table, PyObject* table_words, unsigned page_size, const std::vector<Plan>& plans) {
  const Owned array(PyObject_CallMethodOneArg(row_ends, FP_NAME("of_table"), table_words));
  Py_buffer view;
  if (PyObject_GetBuffer(array.get(), &view, PyBUF_WRITABLE) < 0) throw Raised{};
  const std::unique_ptr<Py_buffer, decltype(&PyBuffer_Release)> release(&view, PyBuffer_Release);
  i64 *known = static_cast<i64*>(view.buf), &era = known[view.len / sizeof(i64) - 1];
  const auto end_of = [&](i64 row) { return high_half(known[row]) == (era & 0x7fffffff) ? low_half(known[row]) : 0; };
  for (const Plan& plan : plans) {
    if (plan.verb == kEvict) continue;
    const bool releases = plan.verb == kRelease, decodes = plan.verb == kDecode;
    const Column &rows = plan.columns[kRows], &ends = plan.columns[kEnds];
    const auto start_of = [&](size_t k) { return decodes ? ends[k] - 1 : plan.columns[kStarts][k]; };
    if (rows.size() != ends.size()) return void(++era);  // Only the device knows the rows.

    // A partly filled page that the host did not leave in this row may have been moved there from any other.
    for (size_t k = 0; k < rows.size(); ++k) {
      const unsigned length = releases ? ends[k] : start_of(k);
      if (length != end_of(rows[k]) && length % page_size) ++era;
    }
    for (size_t k = 0; !releases && k < rows.size(); ++k) {
      const i64 start = start_of(k), last = end_of(rows[k]);
      if (start < last && start < ends[k] && last % page_size) {
        return void(Owned(PyObject_CallMethod(row_ends, "check_loss", "OLL", table, rows[k], last)));
      }
    }
    for (size_t k = 0; k < rows.size(); ++k) known[rows[k]] = releases ? 0 : pack(ends[k], era & 0x7fffffff);
  }
}

}  // namespace fusedpool
