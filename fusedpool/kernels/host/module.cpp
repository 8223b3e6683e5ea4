// fusedpool.kernels._host: the kernels compiled for the host, and the batch planner that every back end uses.
//
// Kernels take addresses as plain integers, which keeps torch out of the build. They trust them, so this module is
// private: kernels/arguments.py checks every tensor first.
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <new>

#include "../csrc/kernels.h"
#include "plan.h"

namespace fusedpool {
namespace {

bool read_words(PyObject* const* args, Py_ssize_t count, i64* words) {
  for (Py_ssize_t k = 0; k < count; ++k) {
    words[k] = PyLong_AsLongLong(args[k]);
    if (words[k] == -1 && PyErr_Occurred()) return false;
  }
  return true;
}

// launch(blocks, words), like every variant's. The host has one block.
template <class Args, void (*kKernel)(const Args&)>
PyObject* launch(PyObject*, PyObject* const* args, Py_ssize_t count) {
  constexpr Py_ssize_t kWords = sizeof(Args) / sizeof(i64);
  if (count != 2 || !PyTuple_Check(args[1]) || PyTuple_GET_SIZE(args[1]) != kWords) {
    return PyErr_Format(PyExc_TypeError, "expected a block count and a tuple of %zd integers", kWords);
  }
  i64 words[kWords];
  if (!read_words(PySequence_Fast_ITEMS(args[1]), kWords, words)) return nullptr;
  Args arguments;
  std::memcpy(&arguments, words, sizeof arguments);
  kKernel(arguments);
  Py_RETURN_NONE;
}

// plan(verb, page_size, max_rows, width, rows, first, second, window)
PyObject* plan(PyObject*, PyObject* const* args, Py_ssize_t count) {
  i64 words[4];
  if (count != 8) return PyErr_Format(PyExc_TypeError, "expected 8 arguments, not %zd", count);
  if (!read_words(args, 4, words)) return nullptr;
  const auto [verb, page_size, max_rows, width] = words;
  if (u64(verb) > kAppend || page_size < 1 || page_size > INT_MAX) {
    return PyErr_Format(PyExc_ValueError, "no verb %lld at page size %lld", verb, page_size);
  }
  if (u64(max_rows) > INT_MAX || u64(width) > INT_MAX) {
    return PyErr_Format(PyExc_ValueError, "the table is %lld by %lld; the limit is %d each way", max_rows, width, INT_MAX);
  }
  const PageSize paging{page_size, page_size & (page_size - 1) ? -1 : __builtin_ctzll(page_size)};
  try {
    return plan_batch(Verb(verb), paging, max_rows, width, args + 4);
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  }
}

// plan_rows(max_rows, distinct, rows)
PyObject* plan_state_rows(PyObject*, PyObject* const* args, Py_ssize_t count) {
  i64 words[2];
  if (count != 3) return PyErr_Format(PyExc_TypeError, "expected 3 arguments, not %zd", count);
  if (!read_words(args, 2, words)) return nullptr;
  if (u64(words[0]) > INT_MAX) return PyErr_Format(PyExc_ValueError, "%lld rows are too many", words[0]);
  try {
    return plan_rows(args[2], words[0], words[1]);
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  }
}

PyObject* address_of(PyObject*, PyObject* packed) {
  char* data = PyBytes_AsString(packed);
  return data ? PyLong_FromVoidPtr(data) : nullptr;
}

template <class Function>
PyCFunction method(Function function) { return reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function)); }

#define FP_METHOD(name, Args) {#name, method(launch<Args, fusedpool::name>), METH_FASTCALL, nullptr},
PyMethodDef methods[] = {
    FP_EACH_KERNEL(FP_METHOD)
    {"plan", method(plan), METH_FASTCALL, nullptr},
    {"plan_rows", method(plan_state_rows), METH_FASTCALL, nullptr},
    {"address_of", address_of, METH_O, nullptr},
    {nullptr, nullptr, 0, nullptr},
};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_host", nullptr, 0, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace
}  // namespace fusedpool

PyMODINIT_FUNC PyInit__host() { return PyModuleDef_Init(&fusedpool::definition); }
