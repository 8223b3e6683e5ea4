// Sums up a list of tensors as bytes that differ if any one's address, type, shape or strides do.
#pragma once
#include "sequence.h"

namespace fusedpool {

// The parts of DLPack 1's stable ABI through which torch describes a tensor with no Python call.
struct DlTensor {
  void* data;
  i32 device[2], ndim;
  unsigned dtype;  // code, bits and lanes
  const i64 *shape, *strides;
  u64 byte_offset;
};

struct DlExchange {
  unsigned major, minor;
  void *previous, *allocator, *to_managed, *from_managed;
  int (*describe)(void* tensor, DlTensor* out);
};

inline const DlExchange* find_exchange(PyObject* tensor_type) {
  const Owned capsule(PyObject_GetAttrString(tensor_type, "__dlpack_c_exchange_api__"));
  const void* table = capsule ? PyCapsule_GetPointer(capsule.get(), "dlpack_exchange_api") : nullptr;
  const auto* api = static_cast<const DlExchange*>(table);
  PyErr_Clear();
  return api && api->major == 1 && api->describe ? api : nullptr;
}

// None unless every item is a plain tensor that DLPack can describe.
inline PyObject* buffer_key(PyObject* buffers, PyObject* tensor_type) {
  static const DlExchange* const exchange = find_exchange(tensor_type);
  const Owned items(PySequence_Tuple(buffers));
  if (!items) return nullptr;
  std::vector<i64> words;
  words.reserve(12 * PyTuple_GET_SIZE(items.get()));
  for (Py_ssize_t k = 0; k < PyTuple_GET_SIZE(items.get()); ++k) {
    PyObject* item = PyTuple_GET_ITEM(items.get(), k);
    DlTensor tensor{};
    if (!exchange || !Py_IS_TYPE(item, reinterpret_cast<PyTypeObject*>(tensor_type)) || exchange->describe(item, &tensor) ||
        (tensor.ndim && !tensor.strides)) {
      PyErr_Clear();
      Py_RETURN_NONE;
    }
    words.push_back(i64(tensor.data) + i64(tensor.byte_offset));
    words.push_back(pack(tensor.dtype, tensor.ndim));
    words.push_back(pack(tensor.device[0], tensor.device[1]));
    words.insert(words.end(), tensor.shape, tensor.shape + tensor.ndim);
    words.insert(words.end(), tensor.strides, tensor.strides + tensor.ndim);
  }
  return PyBytes_FromStringAndSize(reinterpret_cast<const char*>(words.data()), words.size() * sizeof(i64));
}

}  // namespace fusedpool
