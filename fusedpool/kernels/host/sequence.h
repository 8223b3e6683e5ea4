// Reads a host sequence (list, tuple, range, numpy array or CPU tensor) as integers, or sets a Python error.
#pragma once
#include <Python.h>

#include <climits>
#include <cstring>
#include <memory>
#include <vector>

#include "../csrc/block.h"

namespace fusedpool {

constexpr Py_ssize_t kMaxBatch = 1 << 24;

struct Unref {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};
using Owned = std::unique_ptr<PyObject, Unref>;

template <class... Args>
bool fail(PyObject* type, const char* format, Args... args) {
  PyErr_Format(type, format, args...);
  return false;
}

inline bool resize(std::vector<i64>& values, Py_ssize_t size, const char* name) {
  if (size > kMaxBatch) return fail(PyExc_ValueError, "%s has %zd entries; the limit is %zd", name, size, kMaxBatch);
  values.resize(size);
  return true;
}

template <class T>
void copy_elements(const Py_buffer& view, std::vector<i64>& values) {
  const char* element = static_cast<const char*>(view.buf);
  const Py_ssize_t step = view.strides ? view.strides[0] : view.itemsize;
  for (i64& value : values) {
    T raw;
    std::memcpy(&raw, element, sizeof raw);
    value = i64(raw);  // A uint64 past 2^63 turns negative, which every caller refuses.
    element += step;
  }
}

inline bool read_buffer(PyObject* object, const char* name, std::vector<i64>& values) {
  Py_buffer view;
  if (PyObject_GetBuffer(object, &view, PyBUF_RECORDS_RO) < 0) {
    PyErr_Clear();
    return fail(PyExc_TypeError, "%s must hold integers", name);
  }
  const std::unique_ptr<Py_buffer, decltype(&PyBuffer_Release)> release(&view, PyBuffer_Release);
  if (view.ndim != 1) return fail(PyExc_ValueError, "%s must have one dimension, not %d", name, view.ndim);
  if (!resize(values, view.shape[0], name)) return false;
  if (values.empty()) return true;  // An empty array is float unless its maker says otherwise.
  const char* format = view.format ? view.format : "B";
  if (*format == '@' || *format == '=' || *format == (PY_LITTLE_ENDIAN ? '<' : '>')) ++format;
  if (!*format || format[1] || !std::strchr("bhilqnBHILQN", *format)) {
    return fail(PyExc_TypeError, "%s must hold native integers, not elements of format '%s'", name, format);
  }
  const bool is_signed = *format >= 'a';
  switch (view.itemsize) {
    case 1: is_signed ? copy_elements<signed char>(view, values) : copy_elements<unsigned char>(view, values); break;
    case 2: is_signed ? copy_elements<short>(view, values) : copy_elements<unsigned short>(view, values); break;
    case 4: is_signed ? copy_elements<int>(view, values) : copy_elements<unsigned>(view, values); break;
    default: copy_elements<i64>(view, values);
  }
  return true;
}

inline bool read_items(PyObject* items, const char* name, std::vector<i64>& values) {
  const Py_ssize_t size = PySequence_Fast_GET_SIZE(items);
  if (!resize(values, size, name)) return false;
  for (Py_ssize_t k = 0; k < size; ++k) {
    PyObject* item = PySequence_Fast_GET_ITEM(items, k);
    int overflow = 0;
    if (PyLong_CheckExact(item)) {
      values[k] = PyLong_AsLongLongAndOverflow(item, &overflow);
    } else {
      if (PyBool_Check(item) || !PyIndex_Check(item)) {
        return fail(PyExc_TypeError, "%s[%zd] must be an integer, not %s", name, k, Py_TYPE(item)->tp_name);
      }
      // __index__ is the caller's code, and may change the list under us.
      const Owned kept(Py_NewRef(item)), number(PyNumber_Index(item));
      if (!number) return false;
      values[k] = PyLong_AsLongLongAndOverflow(number.get(), &overflow);
    }
    if (PySequence_Fast_GET_SIZE(items) != size) return fail(PyExc_ValueError, "%s changed while it was read", name);
    if (overflow) return fail(PyExc_ValueError, "%s[%zd] does not fit in 64 bits", name, k);
  }
  return true;
}

inline bool read_sequence(PyObject* object, const char* name, std::vector<i64>& values) {
  if (PyList_Check(object) || PyTuple_Check(object)) return read_items(object, name, values);
  if (PyObject_CheckBuffer(object)) return read_buffer(object, name, values);
  static PyObject* const numpy = PyUnicode_InternFromString("numpy");
  if (const Owned array{PyObject_CallMethodNoArgs(object, numpy)}) return read_buffer(array.get(), name, values);
  if (!PyErr_ExceptionMatches(PyExc_Exception)) return false;
  const bool is_tensor = !PyErr_ExceptionMatches(PyExc_AttributeError);
  PyErr_Clear();
  if (is_tensor) return fail(PyExc_TypeError, "%s must be an integer tensor on the host, where it is read", name);
  if (!PySequence_Check(object) || PyUnicode_Check(object)) {
    return fail(PyExc_TypeError, "%s must be a list, numpy array or CPU tensor, not %s", name, Py_TYPE(object)->tp_name);
  }
  const Py_ssize_t size = PySequence_Size(object);
  if (size < 0 || !resize(values, size, name)) return false;
  const Owned items(PySequence_Tuple(object));
  return items && read_items(items.get(), name, values);
}

}  // namespace fusedpool
