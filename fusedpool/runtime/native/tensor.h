// Reads a plain tensor through DLPack, with no Python call. Any other goes to runtime/checks.py, which describes it or
// says what is wrong with it.
#pragma once
#include "objects.h"  // first, for Python.h

#include <dlpack/dlpack.h>

namespace fusedpool {

constexpr i64 kMaxItems = kUnclaimed;  // An item's index must fit in a claim and in a fault key.
constexpr i64 kHost = -1;              // as a device's number

// Set once, as the module loads.
inline PyTypeObject *tensor_type, *index_type, *table_type, *batch_type, *segments_type;
inline PyObject *checks, *absent, *no_batch;
inline const DLPackExchangeAPI* exchange;  // null where torch has none

inline void import_types() {
  const auto type = [](const char* module, const char* name) {
    return reinterpret_cast<PyTypeObject*>(attribute_of(module, name).release());
  };
  const char* ops = "fusedpool.kernels.ops";
  index_type = type(ops, "Index"), table_type = type(ops, "Table");
  absent = attribute_of(ops, "ABSENT").release(), no_batch = attribute_of(ops, "NO_BATCH").release();
  batch_type = type(ops, "Batch"), segments_type = type(ops, "Segments");
  tensor_type = type("torch", "Tensor");
  checks = Owned(PyImport_ImportModule("fusedpool.runtime.checks")).release();
  PyObject* capsule = PyObject_GetAttrString(reinterpret_cast<PyObject*>(tensor_type), "__dlpack_c_exchange_api__");
  const auto* found = static_cast<DLPackExchangeAPI*>(capsule ? PyCapsule_GetPointer(capsule, "dlpack_exchange_api") : nullptr);
  PyErr_Clear();
  if (found && found->header.version.major == DLPACK_MAJOR_VERSION && found->dltensor_from_py_object_no_sync) exchange = found;
}

inline Owned to_python(Index index) { return index.address ? make_tuple(index_type, index.address, index.stride) : to_python(absent); }

inline Owned to_python(const Batch& batch) {
  if (!batch.num_rows) return to_python(no_batch);
  return make_tuple(batch_type, to_python(batch.rows), to_python(batch.starts), to_python(batch.ends),
                    to_python(batch.window_starts), batch.num_rows, batch.num_tokens, batch.num_pages, batch.num_peers);
}

// A `runtime.device.Device`.
struct Device {
  PyObject* object;
  i64 number;

  explicit Device(PyObject* device)
      : object(device), number(read_word(Owned(PyObject_GetAttr(device, FP_NAME("number"))).get())) {}
  Owned torch_device() const { return PyObject_GetAttr(object, FP_NAME("torch_device")); }
  i64 upload(const Owned& packed) const {
    return read_word(Owned(PyObject_CallMethodOneArg(object, FP_NAME("upload"), packed.get())).get());
  }
};

struct Tensor : DLTensor {
  // False unless `object` is exactly a dense torch.Tensor with memory, on device `number`.
  bool read(PyObject* object, i64 number) {
    if (!exchange || !Py_IS_TYPE(object, tensor_type)) return false;
    if (exchange->dltensor_from_py_object_no_sync(object, this) != 0) {
      PyErr_Clear();
      return false;
    }
    const bool on_gpu = device.device_type == kDLCUDA || device.device_type == kDLROCM;
    return data && (!ndim || strides) && (on_gpu ? device.device_id == number : device.device_type == kDLCPU && number == kHost);
  }
  i64 address() const { return i64(data) + i64(byte_offset); }
  bool holds_int(int bits) const { return dtype.code == kDLInt && dtype.bits == bits; }
  bool is_index() const { return ndim == 1 && (holds_int(64) || holds_int(32)) && shape[0] <= kMaxItems; }
  Index index() const { return {address(), i64(u64(strides[0]) * (dtype.bits / 8)) | (dtype.bits == 64)}; }
};

// A tensor of int32 or int64 as a vector. `flat` is the tensor that `index` points into, which may be a copy.
struct Vector {
  Index index;
  i64 count;
  Owned flat;
};

inline Vector read_vector(const char* name, PyObject* object, const Device& device) {
  if (Tensor tensor; tensor.read(object, device.number) && tensor.is_index()) {
    return {tensor.index(), tensor.shape[0], Py_NewRef(object)};
  }
  const Owned found(PyObject_CallMethod(checks, "describe_vector", "sOO", name, object, device.torch_device().get()));
  return {read_words<Index>(PyTuple_GET_ITEM(found.get(), 0)), read_word(PyTuple_GET_ITEM(found.get(), 1)),
          Py_NewRef(PyTuple_GET_ITEM(found.get(), 2))};
}

// The device's copy of a host sequence of `count` entries.
inline Index read_copy(const char* name, PyObject* object, const Device& device, i64 count) {
  const Vector copy = read_vector(name, object, device);
  if (copy.count == count && copy.flat.get() == object) return copy.index;
  const Owned shape(PySequence_List(Owned(PyObject_GetAttrString(object, "shape")).get()));
  raise(PyExc_ValueError, "%s must have shape [%lld], like the host sequences, not %R", name, count, shape.get());
}

inline Table read_table(PyObject* object, const Device& device) {
  if (Tensor tensor; tensor.read(object, device.number) && tensor.ndim == 2 && tensor.holds_int(32)) {
    const i64 row_stride = u64(tensor.strides[0]) * sizeof(i32), column_stride = u64(tensor.strides[1]) * sizeof(i32);
    return {tensor.address(), row_stride, column_stride, tensor.shape[0], tensor.shape[1]};
  }
  return read_words<Table>(Owned(PyObject_CallMethod(checks, "describe_table", "OO", object, device.torch_device().get())).get());
}

}  // namespace fusedpool
