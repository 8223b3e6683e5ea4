// Owned references, errors and results, for the code that talks to Python.
#pragma once
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <initializer_list>
#include <memory>
#include <vector>

#include "../../kernels/csrc/arguments.h"

namespace fusedpool {

struct Unref {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};

// Thrown once a Python exception is set, and caught where the call returns to Python.
struct Raised {};

template <class... Args>
[[noreturn]] void raise(PyObject* type, const char* format, Args... args) {
  PyErr_Format(type, format, args...);
  throw Raised{};
}

// A new reference from a call that gives null on failure.
struct Owned : std::unique_ptr<PyObject, Unref> {
  Owned(PyObject* object) : unique_ptr(object) {
    if (!object) throw Raised{};
  }
};

#define FP_NAME(text) ([] { static PyObject* const name = PyUnicode_InternFromString(text); return name; }())

inline i64 read_word(PyObject* number) {
  const i64 word = PyLong_AsLongLong(number);
  if (word == -1 && PyErr_Occurred()) throw Raised{};
  return word;
}

// Append the integers of a tuple, and of the tuples in it, in order.
inline i64* flatten(PyObject* value, i64* next, const i64* end) {
  if (!PyTuple_Check(value)) {
    if (next == end) raise(PyExc_TypeError, "too many argument words");
    *next = read_word(value);
    return next + 1;
  }
  for (Py_ssize_t k = 0; k < PyTuple_GET_SIZE(value); ++k) next = flatten(PyTuple_GET_ITEM(value, k), next, end);
  return next;
}

// One of the argument types of ops.py, from its words.
template <class Words>
Words read_words(PyObject* tuple) {
  constexpr size_t kCount = sizeof(Words) / sizeof(i64);
  i64 words[kCount];
  if (flatten(tuple, words, words + kCount) != words + kCount) raise(PyExc_TypeError, "too few argument words");
  Words typed;
  __builtin_memcpy(&typed, words, sizeof typed);
  return typed;
}

inline Owned to_python(i64 word) { return PyLong_FromLongLong(word); }
inline Owned to_python(Owned object) { return object; }
inline Owned to_python(PyObject* borrowed) { return Py_NewRef(borrowed); }

// A tuple of `type`, which may be a named one.
template <class... Items>
Owned make_tuple(PyTypeObject* type, Items... items) {
  Owned tuple(type == &PyTuple_Type ? PyTuple_New(sizeof...(items)) : type->tp_alloc(type, sizeof...(items)));
  Py_ssize_t next = 0;
  for (PyObject* item : {to_python(std::move(items)).release()...}) PyTuple_SET_ITEM(tuple.get(), next++, item);
  return tuple;
}

inline Owned to_bytes(const void* data, size_t size) { return PyBytes_FromStringAndSize(static_cast<const char*>(data), size); }

inline Owned attribute_of(const char* module, const char* name) {
  return PyObject_GetAttrString(Owned(PyImport_ImportModule(module)).get(), name);
}

}  // namespace fusedpool
