// Reads a host sequence (list, tuple, range, numpy array or CPU tensor) as a column, or sets a Python error.
#pragma once
#include "tensors.h"  // first, for Python.h

#include <climits>
#include <cstring>

namespace fusedpool {

constexpr Py_ssize_t kMaxBatch = 1 << 24;

// Rows or bounds as int32. Every caller refuses a value outside [0, 2^31), so each of those is held as -1.
class Column {
 public:
  Column() = default;
  Column(const Column&) = delete;

  bool resize(Py_ssize_t size, const char* name) {
    if (size > kMaxBatch) return fail(PyExc_ValueError, "%s has %zd entries; the limit is %zd", name, size, kMaxBatch);
    if (size > kInline) {
      heap_.reset(new i32[size]);
      words_ = heap_.get();
    }
    size_ = size;
    return true;
  }
  void truncate(i64 size) { size_ = size; }

  void set(i64 k, i64 value) {
    words_[k] = value >> 31 ? -1 : i32(value);
    if (FP_UNLIKELY(value >> 31) && !first_stray_) first_stray_ = value;
  }

  // Fill it from elements `step` bytes apart. A uint64 past 2^63 turns negative.
  template <class T>
  void copy(const void* first, i64 step) {
    const auto element = [=](i64 k, i64 apart) {
      T raw;
      std::memcpy(&raw, static_cast<const char*>(first) + k * apart, sizeof raw);
      return i64(raw);
    };
    if (step == sizeof(T)) {  // A pass with no branch, which vectorises.
      i64 bits = 0;
      i32* __restrict words = words_;
      for (i64 k = 0, size = size_; k < size; ++k) {
        bits |= element(k, sizeof(T));
        words[k] = i32(element(k, sizeof(T)));
      }
      if (!(bits >> 31)) return;
    }
    for (i64 k = 0; k < size_; ++k) set(k, element(k, step));
  }

  i64 size() const { return size_; }
  i32* begin() const { return words_; }
  i32* end() const { return words_ + size_; }
  i32 operator[](i64 k) const { return words_[k]; }
  // What the caller passed at `k`, which no -1 may come before.
  i64 given(i64 k) const { return words_[k] < 0 ? first_stray_ : words_[k]; }

 private:
  static constexpr Py_ssize_t kInline = 512;  // Usual batches then need no heap.
  i32* words_ = inline_;
  i64 size_ = 0, first_stray_ = 0;
  std::unique_ptr<i32[]> heap_;
  i32 inline_[kInline];
};

// The leading fields of a numpy array, which numpy's ABI fixes. Its buffer protocol builds a format string each time.
struct Array {
  PyObject_HEAD
  char* data;
  int ndim;
  const Py_ssize_t *shape, *strides;
  PyObject *base, *dtype;
};

// Set once, as the module loads.
inline PyObject *array_type, *int32_type, *int64_type;

inline bool find_numpy() {
  const Owned numpy(PyImport_ImportModule("numpy"));
  return numpy && (array_type = PyObject_GetAttrString(numpy.get(), "ndarray")) &&
         (int32_type = PyObject_CallMethod(numpy.get(), "dtype", "s", "int32")) &&
         (int64_type = PyObject_CallMethod(numpy.get(), "dtype", "s", "int64"));
}

inline bool read_vector(const void* first, i64 size, i64 step, bool wide, const char* name, Column& column) {
  if (!column.resize(size, name)) return false;
  wide ? column.copy<i64>(first, step) : column.copy<i32>(first, step);
  return true;
}

inline bool read_buffer(PyObject* object, const char* name, Column& column) {
  Py_buffer view;
  if (PyObject_GetBuffer(object, &view, PyBUF_RECORDS_RO) < 0) {
    PyErr_Clear();
    return fail(PyExc_TypeError, "%s must hold integers", name);
  }
  const std::unique_ptr<Py_buffer, decltype(&PyBuffer_Release)> release(&view, PyBuffer_Release);
  if (view.ndim != 1) return fail(PyExc_ValueError, "%s must have one dimension, not %d", name, view.ndim);
  if (!column.resize(view.shape[0], name)) return false;
  if (!column.size()) return true;  // An empty array is float unless its maker says otherwise.
  const char* format = view.format ? view.format : "B";
  if (*format == '@' || *format == '=' || *format == (PY_LITTLE_ENDIAN ? '<' : '>')) ++format;
  if (!*format || format[1] || !std::strchr("bhilqnBHILQN", *format)) {
    return fail(PyExc_TypeError, "%s must hold native integers, not elements of format '%s'", name, format);
  }
  const bool is_signed = *format >= 'a';
  const i64 step = view.strides ? view.strides[0] : view.itemsize;
  switch (view.itemsize) {
    case 1: is_signed ? column.copy<signed char>(view.buf, step) : column.copy<unsigned char>(view.buf, step); break;
    case 2: is_signed ? column.copy<short>(view.buf, step) : column.copy<unsigned short>(view.buf, step); break;
    case 4: is_signed ? column.copy<i32>(view.buf, step) : column.copy<unsigned>(view.buf, step); break;
    default: column.copy<i64>(view.buf, step);
  }
  return true;
}

inline bool read_items(PyObject* items, const char* name, Column& column) {
  const Py_ssize_t size = PySequence_Fast_GET_SIZE(items);
  if (!column.resize(size, name)) return false;
  for (Py_ssize_t k = 0; k < size; ++k) {
    PyObject* item = PySequence_Fast_GET_ITEM(items, k);
    int overflow = 0;
    if (PyLong_CheckExact(item)) {
      column.set(k, PyLong_AsLongLongAndOverflow(item, &overflow));
    } else {
      if (PyBool_Check(item) || !PyIndex_Check(item)) {
        return fail(PyExc_TypeError, "%s[%zd] must be an integer, not %s", name, k, Py_TYPE(item)->tp_name);
      }
      // __index__ is the caller's code, and may change the list under us.
      const Owned kept(Py_NewRef(item)), number(PyNumber_Index(item));
      if (!number) return false;
      column.set(k, PyLong_AsLongLongAndOverflow(number.get(), &overflow));
    }
    if (PySequence_Fast_GET_SIZE(items) != size) return fail(PyExc_ValueError, "%s changed while it was read", name);
    if (overflow) return fail(PyExc_ValueError, "%s[%zd] does not fit in 64 bits", name, k);
  }
  return true;
}

// Have arguments.py check a tensor that `numpy()` is about to trust.
inline bool check_host_tensor(PyObject* tensor, const char* name) {
  const Owned arguments(PyImport_ImportModule("fusedpool.kernels.arguments"));
  return arguments && Owned(PyObject_CallMethod(arguments.get(), "check_memory", "sO", name, tensor));
}

inline bool read_sequence(PyObject* object, const char* name, Column& column) {
  if (Py_IS_TYPE(object, reinterpret_cast<PyTypeObject*>(array_type))) {
    const Array& array = *reinterpret_cast<const Array*>(object);
    if (array.ndim == 1 && (array.dtype == int64_type || array.dtype == int32_type)) {
      return read_vector(array.data, array.shape[0], array.strides[0], array.dtype == int64_type, name, column);
    }
  }
  if (PyList_Check(object) || PyTuple_Check(object)) return read_items(object, name, column);
  if (PyObject_CheckBuffer(object)) return read_buffer(object, name, column);
  if (Tensor tensor{}; describe(object, tensor) && tensor.on_host() && tensor.is_index()) {
    const Index index = tensor.every(1);
    return read_vector(pointer_to<void>(index.address), tensor.shape[0], index.step & ~1LL, index.step & 1, name, column);
  }
  if (PyObject_TypeCheck(object, tensor_type) && !check_host_tensor(object, name)) return false;
  static PyObject* const numpy = PyUnicode_InternFromString("numpy");
  if (const Owned array{PyObject_CallMethodNoArgs(object, numpy)}) return read_buffer(array.get(), name, column);
  if (!PyErr_ExceptionMatches(PyExc_Exception)) return false;
  const bool is_tensor = !PyErr_ExceptionMatches(PyExc_AttributeError);
  PyErr_Clear();
  if (is_tensor) return fail(PyExc_TypeError, "%s must be an integer tensor on the host, where it is read", name);
  if (!PySequence_Check(object) || PyUnicode_Check(object)) {
    return fail(PyExc_TypeError, "%s must be a list, numpy array or CPU tensor, not %s", name, Py_TYPE(object)->tp_name);
  }
  const Py_ssize_t size = PySequence_Size(object);
  if (size < 0 || !column.resize(size, name)) return false;
  const Owned items(PySequence_Tuple(object));
  return items && read_items(items.get(), name, column);
}

}  // namespace fusedpool
