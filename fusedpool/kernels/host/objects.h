// Owned references, errors and results, for the code that talks to Python.
#pragma once
#include <Python.h>

#include <initializer_list>
#include <memory>

#include "../csrc/block.h"

namespace fusedpool {

struct Unref {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};
using Owned = std::unique_ptr<PyObject, Unref>;

template <class... Args>
bool fail(PyObject* type, const char* format, Args... args) {
  PyErr_Format(type, format, args...);
  return false;
}

// `function` as a method table holds it, whatever its calling convention.
template <class Function>
PyCFunction method(Function function) { return reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function)); }

// A tuple of `type`, which may be a named one, that holds `objects` and then `numbers`.
inline PyObject* make_tuple(PyObject* type, std::initializer_list<PyObject*> objects, std::initializer_list<i64> numbers) {
  auto* kind = reinterpret_cast<PyTypeObject*>(type);
  if (!PyType_Check(type) || !PyType_FastSubclass(kind, Py_TPFLAGS_TUPLE_SUBCLASS)) {
    return PyErr_Format(PyExc_TypeError, "expected a tuple type");
  }
  const Py_ssize_t size = objects.size() + numbers.size();
  Owned tuple(kind == &PyTuple_Type ? PyTuple_New(size) : kind->tp_alloc(kind, size));
  if (!tuple) return nullptr;
  Py_ssize_t place = 0;
  for (PyObject* object : objects) PyTuple_SET_ITEM(tuple.get(), place++, Py_NewRef(object));
  for (const i64 number : numbers) {
    PyObject* item = PyLong_FromLongLong(number);
    if (!item) return nullptr;
    PyTuple_SET_ITEM(tuple.get(), place++, item);
  }
  return tuple.release();
}

// Read the `count` integers at `items`.
inline bool read_words(PyObject* const* items, Py_ssize_t count, i64* words) {
  for (Py_ssize_t k = 0; k < count; ++k) {
    words[k] = PyLong_AsLongLong(items[k]);
    if (words[k] == -1 && PyErr_Occurred()) return false;
  }
  return true;
}

}  // namespace fusedpool
