// fusedpool.kernels._planner: checks and packs a call's host arguments, for every back end.
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <new>

#include "plan.h"

namespace fusedpool {
namespace {

bool read_page_size(PyObject* number, i64& size) {
  return read_words(&number, 1, &size) &&
         ((size >= 1 && size <= INT_MAX) || fail(PyExc_ValueError, "there is no page size %lld", size));
}

bool read_bounds(PyObject* page_size, PyObject* table, Bounds& bounds) {
  i64 size, shape[2] = {INT_MAX, INT_MAX};
  const Py_ssize_t count = PyTuple_Check(table) ? PyTuple_GET_SIZE(table) : -1;
  if (count != 0 && count != 5) return fail(PyExc_TypeError, "expected a table's words, or none");
  if (!read_page_size(page_size, size) || (count && !read_words(PySequence_Fast_ITEMS(table) + 3, 2, shape))) return false;
  if (u64(shape[0]) > INT_MAX || u64(shape[1]) > INT_MAX) {
    return fail(PyExc_ValueError, "the table is %lld by %lld; the limit is %d each way", shape[0], shape[1], INT_MAX);
  }
  bounds = {{size, size & (size - 1) ? -1 : __builtin_ctzll(size)}, shape[0], shape[1]};
  return true;
}

// plan(Batch, verb, page_size, table words, rows, first, second, window)
PyObject* plan(PyObject* const* args) {
  i64 verb;
  Bounds bounds;
  Plan batch;
  if (!read_words(args + 1, 1, &verb) || !read_bounds(args[2], args[3], bounds)) return nullptr;
  if (u64(verb) > kAppend) return PyErr_Format(PyExc_ValueError, "there is no verb %lld", verb);
  if (!batch.read(Verb(verb), bounds, args + 4)) return nullptr;
  const Owned packed(pack_plans(batch));
  if (!packed) return nullptr;
  return make_tuple(args[0], {args[3], packed.get()}, {batch.num_rows(), batch.num_tokens, batch.num_pages, batch.num_peers});
}

// Read a step's `release` or `evict`: None, or from three to `most` sequences. `counted` becomes whether it had a fourth.
bool read_frees(Verb verb, const Bounds& bounds, PyObject* parts, Py_ssize_t most, Plan& frees, bool& counted) {
  if (parts == Py_None) return true;
  const Py_ssize_t size = PyTuple_Check(parts) || PyList_Check(parts) ? Py_SIZE(parts) : 0;
  if (size < 3 || size > most) {
    return fail(PyExc_TypeError, "%s must be (rows, starts, ends%s)", verb == kEvict ? "evict" : "release",
                most > 3 ? ", and perhaps evicted" : "");
  }
  Owned kept[4];  // Reading one may run code that changes the list.
  PyObject* sequences[4];
  for (int k = 0; k < 4; ++k) kept[k].reset(sequences[k] = Py_NewRef(k < size ? PySequence_Fast_GET_ITEM(parts, k) : Py_None));
  counted |= sequences[3] != Py_None;
  return frees.read(verb, bounds, sequences);
}

// plan_step(Step, windowed, page_size, table words, rows, new_lens, release, evict)
PyObject* plan_step(PyObject* const* args) {
  Bounds bounds;
  Plan released, evicted, decoded;
  bool counted = false;
  if (!read_bounds(args[2], args[3], bounds) || !decoded.read(kDecode, bounds, args + 4) ||
      !read_frees(kRelease, bounds, args[6], 3 + (args[1] == Py_True), released, counted) ||
      !read_frees(kEvict, bounds, args[7], 3, evicted, counted)) {
    return nullptr;
  }
  const Owned packed(pack_plans(released, evicted, decoded));
  if (!packed) return nullptr;
  return make_tuple(args[0], {args[3], packed.get()},
                    {released.num_rows(), released.num_pages, evicted.num_rows(), evicted.num_pages, decoded.num_rows(),
                     decoded.num_pages, evicted.num_pages + (counted ? released.num_peers : 0), !counted && released.num_pages});
}

// plan_rows(mirror, rows, distinct) -> (packed, how many were named, each packed row's byte of the mirror)
PyObject* plan_rows(PyObject* const* args) {
  if (!PyByteArray_Check(args[0])) return PyErr_Format(PyExc_TypeError, "the mirror must be a bytearray");
  Column rows;
  if (!read_sequence(args[1], "rows", rows)) return nullptr;
  const i64 named = rows.size(), max_rows = lesser(PyByteArray_GET_SIZE(args[0]), INT_MAX);
  if (!check_rows(rows, max_rows)) return nullptr;
  if (args[2] != Py_True) drop_repeats(rows, max_rows);
  if (args[2] == Py_True && !check_distinct(rows, max_rows)) return nullptr;
  const Owned packed(PyBytes_FromStringAndSize(reinterpret_cast<const char*>(rows.begin()), rows.size() * sizeof(i32)));
  const Owned bits(PyBytes_FromStringAndSize(nullptr, rows.size())), count(PyLong_FromLongLong(named));
  if (!packed || !bits || !count) return nullptr;
  const char* mirror = PyByteArray_AS_STRING(args[0]);
  char* byte = PyBytes_AS_STRING(bits.get());
  for (const i32 row : rows) *byte++ = mirror[row];
  return PyTuple_Pack(3, packed.get(), count.get(), bits.get());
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

// table_words(table, device)
PyObject* py_table_words(PyObject* const* args) { return table_words(args[0], args[1]); }

// is_index(tensor, device)
PyObject* is_index(PyObject* const* args) {
  Tensor tensor{};
  return PyBool_FromLong(describe_on(args[0], args[1], tensor) && tensor.is_index());
}

// are_copies(copies, device, num_rows): whether each is None or a plain index of that length
PyObject* are_copies(PyObject* const* args) {
  i64 num_rows;
  if (!PyTuple_Check(args[0])) return PyErr_Format(PyExc_TypeError, "expected a tuple of copies");
  if (!read_words(args + 2, 1, &num_rows)) return nullptr;
  for (Py_ssize_t c = 0; c < PyTuple_GET_SIZE(args[0]); ++c) {
    PyObject* copy = PyTuple_GET_ITEM(args[0], c);
    Tensor tensor{};
    if (copy != Py_None && !(describe_on(copy, args[1], tensor) && tensor.is_index() && tensor.shape[0] == num_rows)) {
      Py_RETURN_FALSE;
    }
  }
  Py_RETURN_TRUE;
}

// column_words(copies, address, num_rows)
PyObject* py_column_words(PyObject* const* args) {
  i64 words[2];
  if (!PyTuple_Check(args[0])) return PyErr_Format(PyExc_TypeError, "expected a tuple of copies");
  return read_words(args + 1, 2, words) ? column_words(args[0], words[0], words[1]) : nullptr;
}

// plan_segments(segments, device, page_size)
PyObject* py_plan_segments(PyObject* const* args) {
  i64 page_size;
  if (!PyTuple_Check(args[0])) return PyErr_Format(PyExc_TypeError, "expected a tuple of segments");
  return read_page_size(args[2], page_size) ? plan_segments(args[0], args[1], page_size) : nullptr;
}

// buffer_key(buffers)
PyObject* py_buffer_key(PyObject* const* args) { return buffer_key(args[0]); }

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
PyObject* with_arity(PyObject*, PyObject* const* args, Py_ssize_t count) {
  if (count != kCount) return PyErr_Format(PyExc_TypeError, "expected %zd arguments, not %zd", kCount, count);
  try {
    return kFunction(args);
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  }
}

#define FP_FUNCTION(name, function, count) {name, method(with_arity<function, count>), METH_FASTCALL, nullptr}
PyMethodDef methods[] = {
    FP_FUNCTION("plan", plan, 8),
    FP_FUNCTION("plan_step", plan_step, 8),
    FP_FUNCTION("plan_segments", py_plan_segments, 3),
    FP_FUNCTION("table_words", py_table_words, 2),
    FP_FUNCTION("column_words", py_column_words, 3),
    FP_FUNCTION("are_copies", are_copies, 3),
    FP_FUNCTION("is_index", is_index, 2),
    FP_FUNCTION("plan_rows", plan_rows, 3),
    FP_FUNCTION("translate_rows", translate_rows, 3),
    FP_FUNCTION("buffer_key", py_buffer_key, 1),
    FP_FUNCTION("address_of", address_of, 1),
    FP_FUNCTION("copy_to", copy_to, 2),
    {nullptr, nullptr, 0, nullptr},
};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_planner", nullptr, 0, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace
}  // namespace fusedpool

PyMODINIT_FUNC PyInit__planner() {
  return fusedpool::find_torch() && fusedpool::find_numpy() ? PyModuleDef_Init(&fusedpool::definition) : nullptr;
}
