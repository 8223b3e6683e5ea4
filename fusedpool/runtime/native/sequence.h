// Reads a host sequence. Lists and tuples of ints, and arrays and tensors of int32 or int64, are read here. Any other
// goes to runtime/checks.py, which makes it a list or says what is wrong with it.
#pragma once
#include "tensor.h"  // first, for Python.h

#include <cstring>

namespace fusedpool {

constexpr i64 kMaxRows = 1 << 24;
using Column = std::vector<i64>;

inline bool read_elements(Index vector, i64 count, Column& column) {
  if (count > kMaxRows) return false;
  column.resize(count);
  if (count && vector.stride == (sizeof(i64) | 1)) {
    std::memcpy(column.data(), pointer_to<char>(vector.address), count * sizeof(i64));
  } else {
    for (i64 k = 0; k < count; ++k) column[k] = vector[k];
  }
  return true;
}

inline bool read_items(PyObject* items, Column& column) {
  if (PySequence_Fast_GET_SIZE(items) > kMaxRows) return false;
  column.resize(PySequence_Fast_GET_SIZE(items));
  PyObject** item = PySequence_Fast_ITEMS(items);
  for (i64& value : column) {
    int overflow = !PyLong_CheckExact(*item);
    if (!overflow) value = PyLong_AsLongLongAndOverflow(*item++, &overflow);
    if (overflow) return false;
  }
  return true;
}

inline bool read_buffer(PyObject* object, Column& column) {
  Py_buffer view;
  if (PyObject_GetBuffer(object, &view, PyBUF_RECORDS_RO) < 0) {
    PyErr_Clear();
    return false;
  }
  const std::unique_ptr<Py_buffer, decltype(&PyBuffer_Release)> release(&view, PyBuffer_Release);
  // Any other byte order or alignment puts a sign before the letter.
  if (view.ndim != 1 || !view.strides || !view.format || !view.format[0] || !std::strchr("ilq", view.format[0])) return false;
  return view.strides[0] % 4 == 0 && read_elements({i64(view.buf), view.strides[0] | (view.itemsize == 8)}, view.shape[0], column);
}

inline Column read_sequence(const char* name, PyObject* object) {
  Column column;
  Tensor tensor;
  const bool done = PyList_Check(object) || PyTuple_Check(object) ? read_items(object, column)
                    : PyObject_CheckBuffer(object)                ? read_buffer(object, column)
                                                                  : tensor.read(object, kHost) && tensor.is_index() &&
                                                                        read_elements(tensor.index(), tensor.shape[0], column);
  if (!done) read_items(Owned(PyObject_CallMethod(checks, "list_of_ints", "sO", name, object)).get(), column);
  return column;
}

// The index of the first value outside [least, most], or -1.
inline i64 find_outside(const Column& values, i64 least, i64 most) {
  u64 signs = 0;  // A first pass with no branch, which vectorises.
  for (const u64 value : values) signs |= value | (value - least) | (most - value);
  for (size_t k = 0; signs >> 63 && k < values.size(); ++k) {
    if (values[k] < least || values[k] > most) return k;
  }
  return -1;
}

// Check that each row exists. A repeat is an error if the rows must be `distinct`, and is otherwise dropped.
inline void check_rows(Column& rows, i64 max_rows, bool distinct) {
  if (const i64 k = find_outside(rows, 0, max_rows - 1); k >= 0) {
    raise(PyExc_ValueError, "rows[%lld] is %lld, but there are %lld rows", k, rows[k], max_rows);
  }
  size_t size = 16, kept = 0;
  while (size < 2 * rows.size()) size *= 2;
  std::vector<i32> seen(size, -1);  // A hash set, so that the cost follows the batch and not the table.
  for (const i64 row : rows) {
    // Nearby rows never collide, and the odd stride scatters those that do.
    size_t bucket = row & (size - 1);
    while (seen[bucket] >= 0 && seen[bucket] != row) bucket = (bucket + (row * 0x9e3779b1 >> 16 | 1)) & (size - 1);
    if (seen[bucket] < 0) {
      rows[kept++] = seen[bucket] = i32(row);
    } else if (distinct) {
      raise(PyExc_ValueError, "row %lld is named twice", row);
    }
  }
  rows.resize(kept);
}

}  // namespace fusedpool
