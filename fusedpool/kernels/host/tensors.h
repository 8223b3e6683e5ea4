// Reads plain tensors with no Python call. Nothing here refuses one: what it cannot vouch for, it leaves to
// kernels/arguments.py, which accepts it or says what is wrong.
#pragma once
#include "objects.h"  // first, for Python.h

#include <vector>

#include "../csrc/reclaim.h"

namespace fusedpool {

constexpr i64 kMaxItems = (1 << 28) - 1;  // An item's index must fit in a claim and in a fault key.

// The parts of DLPack 1's stable ABI through which torch describes a tensor.
struct Tensor {
  void* data;
  i32 device_type, device_index, ndim;
  unsigned char code, bits;
  unsigned short lanes;
  const i64 *shape, *strides;
  u64 byte_offset;

  i64 address() const { return i64(data) + i64(byte_offset); }
  i64 place() const { return pack(device_type, device_index); }
  bool on_host() const { return device_type == 1; }
  bool holds_int(int width) const { return code == 0 && bits == width && lanes == 1; }
  bool is_index() const { return data && ndim == 1 && (holds_int(64) || holds_int(32)) && shape[0] <= kMaxItems; }
  Index every(i64 nth) const { return {address(), i64(u64(strides[0]) * nth * (bits / 8)) | (bits == 64)}; }
};

struct Exchange {
  unsigned major, minor;
  void *previous, *allocator, *to_managed, *from_managed;
  int (*describe)(void* tensor, Tensor* out);
};

// Set once, as the module loads. `exchange` stays null where torch has none.
inline PyTypeObject* tensor_type;
inline const Exchange* exchange;

inline bool find_torch() {
  const Owned torch(PyImport_ImportModule("torch"));
  PyObject* type = torch ? PyObject_GetAttrString(torch.get(), "Tensor") : nullptr;
  if (!type) return false;
  tensor_type = reinterpret_cast<PyTypeObject*>(type);
  const Owned capsule(PyObject_GetAttrString(type, "__dlpack_c_exchange_api__"));
  const auto* found = static_cast<Exchange*>(capsule ? PyCapsule_GetPointer(capsule.get(), "dlpack_exchange_api") : nullptr);
  PyErr_Clear();
  if (found && found->major == 1 && found->describe) exchange = found;
  return true;
}

inline bool describe(PyObject* object, Tensor& tensor) {
  if (!exchange || !Py_IS_TYPE(object, tensor_type)) return false;
  if (exchange->describe(object, &tensor) == 0) return !tensor.ndim || tensor.strides;
  PyErr_Clear();
  return false;
}

// The same for a tensor that must be on a `torch.device`.
inline bool describe_on(PyObject* object, PyObject* device, Tensor& tensor) {
  static PyObject* const name = PyUnicode_InternFromString("device");
  if (!Py_IS_TYPE(object, tensor_type)) return false;
  const Owned actual(PyObject_GetAttr(object, name));
  const int same = actual ? PyObject_RichCompareBool(actual.get(), device, Py_EQ) : -1;
  if (same < 0) PyErr_Clear();
  return same > 0 && describe(object, tensor);
}

// A table's address, steps in bytes and shape; or None.
inline PyObject* table_words(PyObject* table, PyObject* device) {
  Tensor tensor{};
  if (!describe_on(table, device, tensor) || !tensor.data || tensor.ndim != 2 || !tensor.holds_int(32)) Py_RETURN_NONE;
  const i64 row_step = u64(tensor.strides[0]) * sizeof(i32), column_step = u64(tensor.strides[1]) * sizeof(i32);
  return make_tuple(reinterpret_cast<PyObject*>(&PyTuple_Type), {},
                    {tensor.address(), row_step, column_step, tensor.shape[0], tensor.shape[1]});
}

// For each of `copies`, an Index: the copy itself, or for None that column of `num_rows` int32 packed at `address`.
// None unless the copies are all plain.
inline PyObject* column_words(PyObject* copies, i64 address, i64 num_rows) {
  Owned words(PyTuple_New(2 * PyTuple_GET_SIZE(copies)));
  for (Py_ssize_t c = 0; words && c < PyTuple_GET_SIZE(copies); ++c) {
    PyObject* copy = PyTuple_GET_ITEM(copies, c);
    Index index{i64(address + c * u64(num_rows) * sizeof(i32)), sizeof(i32)};
    if (copy != Py_None) {
      Tensor tensor{};
      if (!describe(copy, tensor) || !tensor.is_index()) Py_RETURN_NONE;
      index = tensor.every(1);
    }
    for (const int k : {0, 1}) {
      PyObject* word = PyLong_FromLongLong(k ? index.step : index.address);
      if (!word) return nullptr;
      PyTuple_SET_ITEM(words.get(), 2 * c + k, word);
    }
  }
  return words.release();
}

// (a SlotRun for each segment, their pages); or None.
inline PyObject* plan_segments(PyObject* segments, PyObject* device, i64 page_size) {
  std::vector<SlotRun> runs(PyTuple_GET_SIZE(segments));
  i64 num_pages = 0, place = 0;
  for (size_t k = 0; k < runs.size(); ++k) {
    PyObject* segment = PyTuple_GET_ITEM(segments, k);
    Tensor tensor{};
    if (!(k ? describe(segment, tensor) && tensor.place() == place : describe_on(segment, device, tensor))) Py_RETURN_NONE;
    if (!tensor.is_index() && !(tensor.ndim == 1 && tensor.shape[0] == 0)) Py_RETURN_NONE;
    place = tensor.place();
    runs[k] = {tensor.every(page_size), (tensor.shape[0] + page_size - 1) / page_size};
    num_pages += runs[k].count;
  }
  const Owned packed(PyBytes_FromStringAndSize(reinterpret_cast<const char*>(runs.data()), runs.size() * sizeof(SlotRun)));
  return packed ? make_tuple(reinterpret_cast<PyObject*>(&PyTuple_Type), {packed.get()}, {num_pages}) : nullptr;
}

// Bytes that differ if any buffer's address, type, device, shape or strides do; or None.
inline PyObject* buffer_key(PyObject* buffers) {
  const Owned items(PySequence_Tuple(buffers));
  if (!items) return nullptr;
  std::vector<i64> words;
  words.reserve(12 * PyTuple_GET_SIZE(items.get()));
  for (Py_ssize_t k = 0; k < PyTuple_GET_SIZE(items.get()); ++k) {
    Tensor tensor{};
    if (!describe(PyTuple_GET_ITEM(items.get(), k), tensor)) Py_RETURN_NONE;
    const i64 type = tensor.code | tensor.bits << 8 | i64(tensor.lanes) << 16;
    words.insert(words.end(), {tensor.address(), pack(type, tensor.ndim), tensor.place()});
    words.insert(words.end(), tensor.shape, tensor.shape + tensor.ndim);
    words.insert(words.end(), tensor.strides, tensor.strides + tensor.ndim);
  }
  return PyBytes_FromStringAndSize(reinterpret_cast<const char*>(words.data()), words.size() * sizeof(i64));
}

}  // namespace fusedpool
