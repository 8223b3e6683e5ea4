// Reads plain tensors with no Python call. Nothing here refuses one: what it cannot vouch for, it leaves to
// kernels/arguments.py, which accepts it or says what is wrong.
#pragma once
#include "objects.h"  // first, for Python.h

#include <vector>

#include "../csrc/reclaim.h"

namespace fusedpool {

constexpr i64 kMaxItems = kUnclaimed;  // An item's index must fit in a claim and in a fault key.

// A view with no memory behind it has its offset for an address. Real ones are higher, and far higher unless Python was
// linked at a fixed address.
inline const u64 lowest_address = u64(std::make_unique<char>().get()) >> 32 ? 1ULL << 32 : 1 << 22;

// The parts of DLPack 1's stable ABI through which torch describes a tensor.
struct Tensor {
  void* data;
  i32 device_type, device_index, ndim;
  unsigned char code, bits;
  unsigned short lanes;
  const i64 *shape, *strides;
  u64 byte_offset;

  i64 address() const { return i64(data) + i64(byte_offset); }
  bool on_host() const { return device_type == 1; }
  bool on_gpu() const { return device_type == 2 || device_type == 10; }  // CUDA, ROCm
  bool surely_has_memory() const { return u64(address()) >= lowest_address; }
  bool holds_int(int width) const { return code == 0 && bits == width && lanes == 1; }
  bool is_index() const {
    if (ndim != 1 || !(holds_int(64) || holds_int(32))) return false;
    return !shape[0] || (shape[0] <= kMaxItems && surely_has_memory());
  }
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

constexpr i64 kHost = -1, kElsewhere = -2;

// A `torch.device` as a GPU's index, kHost or kElsewhere.
inline i64 place_of(PyObject* device) {
  static PyObject* const places = PyDict_New();
  if (PyObject* known = PyDict_GetItem(places, device)) return PyLong_AsLong(known);
  const Owned type(PyObject_GetAttrString(device, "type")), index(type ? PyObject_GetAttrString(device, "index") : nullptr);
  const auto is = [&](const char* name) {
    return index && PyUnicode_Check(type.get()) && !PyUnicode_CompareWithASCIIString(type.get(), name);
  };
  const i64 place = is("cpu") ? kHost : is("cuda") && PyLong_Check(index.get()) ? PyLong_AsLong(index.get()) : kElsewhere;
  if (const Owned number{PyLong_FromLong(place)}; number && index) PyDict_SetItem(places, device, number.get());
  PyErr_Clear();
  return place;
}

inline bool describe(PyObject* object, Tensor& tensor) {
  if (!exchange || !Py_IS_TYPE(object, tensor_type)) return false;
  if (exchange->describe(object, &tensor) == 0) return !tensor.ndim || tensor.strides;
  PyErr_Clear();
  return false;
}

// The same for a tensor that must be on a `torch.device`. The tensor's own `device` would run any torch function mode.
inline bool describe_on(PyObject* object, PyObject* device, Tensor& tensor) {
  if (!describe(object, tensor)) return false;
  const i64 place = place_of(device);
  return tensor.on_host() ? place == kHost : tensor.on_gpu() && place == tensor.device_index;
}

// A table's address, steps in bytes and shape; or None.
inline PyObject* table_words(PyObject* table, PyObject* device) {
  Tensor tensor{};
  if (!describe_on(table, device, tensor) || !tensor.surely_has_memory()) Py_RETURN_NONE;
  if (tensor.ndim != 2 || !tensor.holds_int(32)) Py_RETURN_NONE;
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
  i64 num_pages = 0;
  for (size_t k = 0; k < runs.size(); ++k) {
    PyObject* segment = PyTuple_GET_ITEM(segments, k);
    Tensor tensor{};
    if (!describe_on(segment, device, tensor) || !tensor.is_index()) Py_RETURN_NONE;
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
    if (!describe(PyTuple_GET_ITEM(items.get(), k), tensor) || !tensor.surely_has_memory()) Py_RETURN_NONE;
    const i64 type = tensor.code | tensor.bits << 8 | i64(tensor.lanes) << 16;
    words.insert(words.end(), {tensor.address(), pack(type, tensor.ndim), pack(tensor.device_type, tensor.device_index)});
    words.insert(words.end(), tensor.shape, tensor.shape + tensor.ndim);
    words.insert(words.end(), tensor.strides, tensor.strides + tensor.ndim);
  }
  return PyBytes_FromStringAndSize(reinterpret_cast<const char*>(words.data()), words.size() * sizeof(i64));
}

}  // namespace fusedpool
