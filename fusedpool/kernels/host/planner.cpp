// fusedpool.kernels._planner: checks and packs a call's host arguments, for every back end.
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <new>

#include "buffers.h"
#include "plan.h"

namespace fusedpool {
namespace {

// plan(verb, page_size, table words, rows, first, second, window)
PyObject* plan(PyObject* const* args) {
  const i64 verb = PyLong_AsLongLong(args[0]), page_size = PyLong_AsLongLong(args[1]);
  i64 address, row_step, column_step, max_rows, width;
  if (PyErr_Occurred()) return nullptr;
  if (!PyTuple_Check(args[2])) return PyErr_Format(PyExc_TypeError, "expected a table's words");
  if (!PyArg_ParseTuple(args[2], "LLLLL", &address, &row_step, &column_step, &max_rows, &width)) return nullptr;
  if (u64(verb) > kAppend || page_size < 1 || page_size > INT_MAX) {
    return PyErr_Format(PyExc_ValueError, "no verb %lld at page size %lld", verb, page_size);
  }
  if (u64(max_rows) > INT_MAX || u64(width) > INT_MAX) {
    return PyErr_Format(PyExc_ValueError, "the table is %lld by %lld; the limit is %d each way", max_rows, width, INT_MAX);
  }
  const PageSize paging{page_size, page_size & (page_size - 1) ? -1 : __builtin_ctzll(page_size)};
  return plan_batch(Verb(verb), paging, max_rows, width, args + 3);
}

// plan_rows(mirror, rows, distinct) -> (packed, how many were named, each packed row's byte of the mirror)
PyObject* plan_state_rows(PyObject* const* args) {
  if (!PyByteArray_Check(args[0])) return PyErr_Format(PyExc_TypeError, "the mirror must be a bytearray");
  Column rows;
  if (!read_sequence(args[1], "rows", rows)) return nullptr;
  if (!check_rows(rows, lesser(PyByteArray_GET_SIZE(args[0]), INT_MAX))) return nullptr;
  const Py_ssize_t named = rows.size();
  if (args[2] != Py_True) drop_repeats(rows);
  if (args[2] == Py_True && !check_distinct(rows)) return nullptr;
  const Owned packed(pack_columns(&rows, 1)), bits(PyBytes_FromStringAndSize(nullptr, rows.size()));
  if (!packed || !bits) return nullptr;
  const char* mirror = PyByteArray_AS_STRING(args[0]);
  char* byte = PyBytes_AS_STRING(bits.get());
  for (const i64 row : rows) *byte++ = mirror[row];
  return Py_BuildValue("OnO", packed.get(), named, bits.get());
}

// translate_rows(mirror, packed, table): mirror[row] = table[mirror[row]] for each row
PyObject* translate_rows(PyObject* const* args) {
  if (!PyByteArray_Check(args[0]) || !PyBytes_Check(args[1]) || !PyBytes_Check(args[2]) || PyBytes_GET_SIZE(args[2]) != 256) {
    return PyErr_Format(PyExc_TypeError, "expected a bytearray, packed rows and a table of 256 bytes");
  }
  unsigned char* mirror = reinterpret_cast<unsigned char*>(PyByteArray_AS_STRING(args[0]));
  const unsigned* rows = reinterpret_cast<const unsigned*>(PyBytes_AS_STRING(args[1]));
  const char* table = PyBytes_AS_STRING(args[2]);
  const Py_ssize_t size = PyByteArray_GET_SIZE(args[0]), count = PyBytes_GET_SIZE(args[1]) / 4;
  for (Py_ssize_t k = 0; k < count; ++k) {
    if (rows[k] < size) mirror[rows[k]] = table[mirror[rows[k]]];
  }
  Py_RETURN_NONE;
}

// buffer_key(buffers, Tensor)
PyObject* key_of(PyObject* const* args) { return buffer_key(args[0], args[1]); }

// address_of(packed)
PyObject* address_of(PyObject* const* args) {
  char* data = PyBytes_AsString(args[0]);
  return data ? PyLong_FromVoidPtr(data) : nullptr;
}

// copy_to(address, packed)
PyObject* copy_to(PyObject* const* args) {
  void* target = PyLong_AsVoidPtr(args[0]);
  const char* data = PyErr_Occurred() ? nullptr : PyBytes_AsString(args[1]);
  if (!data) return nullptr;
  std::memcpy(target, data, PyBytes_GET_SIZE(args[1]));
  Py_RETURN_NONE;
}

template <PyObject* (*kFunction)(PyObject* const*), Py_ssize_t kCount>
PyObject* counted(PyObject*, PyObject* const* args, Py_ssize_t count) {
  if (count != kCount) return PyErr_Format(PyExc_TypeError, "expected %zd arguments, not %zd", kCount, count);
  try {
    return kFunction(args);
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  }
}

#define FP_FUNCTION(name, function, count) \
  {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(counted<function, count>)), METH_FASTCALL, nullptr}
PyMethodDef methods[] = {
    FP_FUNCTION("plan", plan, 7),
    FP_FUNCTION("plan_rows", plan_state_rows, 3),
    FP_FUNCTION("translate_rows", translate_rows, 3),
    FP_FUNCTION("buffer_key", key_of, 2),
    FP_FUNCTION("address_of", address_of, 1),
    FP_FUNCTION("copy_to", copy_to, 2),
    {nullptr, nullptr, 0, nullptr},
};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_planner", nullptr, 0, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace
}  // namespace fusedpool

PyMODINIT_FUNC PyInit__planner() { return PyModuleDef_Init(&fusedpool::definition); }
