// fusedpool.runtime._native, which _native.pyi describes: the planner of every call, and the kernels built for the host.
// Kernels take addresses as plain integers, which keeps torch out of the build.
#include "plan.h"  // first, for Python.h

#include <algorithm>
#include <climits>

#include "entries.h"  // setup.py writes it from ops.py
#include "lengths.h"
#include "row_ends.h"

namespace fusedpool {
namespace {

using Args = PyObject* const*;

Owned plan(Args args, Py_ssize_t count) {
  constexpr int kFirstPart = 5;
  const Device device(args[0]);
  const i64 page_size = read_word(args[1]);
  PyObject *const table_object = args[3], *const row_ends = args[4];
  const bool appends = read_word(PyTuple_GET_ITEM(args[count - 1], 0)) == kAppend;
  const Table table = appends ? Table{0, 0, 0, INT_MAX, INT_MAX} : read_table(table_object, device);
  if (table.num_rows > INT_MAX || table.width > INT_MAX) {
    raise(PyExc_ValueError, "the table is %lld by %lld; the limit is %d each way", table.num_rows, table.width, INT_MAX);
  }
  std::vector<Plan> plans(count - kFirstPart);
  size_t num_packed = 0;
  for (size_t k = 0; k < plans.size(); ++k) {
    if (args[kFirstPart + k] != Py_None) plans[k].read(args[kFirstPart + k], device, table, page_size, args[2] == Py_True);
    plans[k].each_to_upload([&](Index&, const Column& values) { num_packed += values.size(); });
  }
  Owned table_words = make_tuple(table_type, table.address, table.row_stride, table.column_stride, table.num_rows, table.width);
  if (row_ends != Py_None) note_ends(row_ends, table_object, table_words.get(), page_size, plans);
  if (num_packed) {
    const Owned packed = to_bytes(nullptr, num_packed * sizeof(i32));
    i32* next = reinterpret_cast<i32*>(PyBytes_AS_STRING(packed.get()));
    for (Plan& plan : plans) {
      plan.each_to_upload([&](Index&, const Column& values) { next = std::copy(values.begin(), values.end(), next); });
    }
    i64 address = device.upload(packed);
    for (Plan& plan : plans) {
      plan.each_to_upload([&](Index& index, const Column& values) {
        index = {address, sizeof(i32)};
        address += values.size() * sizeof(i32);
      });
    }
  }
  Owned result(PyTuple_New(1 + plans.size()));
  PyTuple_SET_ITEM(result.get(), 0, table_words.release());
  for (size_t k = 0; k < plans.size(); ++k) PyTuple_SET_ITEM(result.get(), 1 + k, to_python(plans[k].batch).release());
  return result;
}

Owned plan_segments(Args args, Py_ssize_t) {
  const Device device(args[0]);
  const i64 page_size = read_word(args[1]);
  Owned tensors(PySequence_List(args[2]));
  std::vector<SlotRun> runs(PyList_GET_SIZE(tensors.get()));
  i64 num_pages = 0;
  for (size_t k = 0; k < runs.size(); ++k) {
    auto [index, count, flat] = read_vector("each segment", PyList_GET_ITEM(tensors.get(), k), device);
    runs[k] = {{index.address, i64(u64(index.stride & ~1LL) * page_size) | (index.stride & 1)}, (count + page_size - 1) / page_size};
    num_pages += runs[k].count;
    PyList_SetItem(tensors.get(), k, flat.release());
  }
  if (num_pages > kMaxItems) raise(PyExc_ValueError, "the segments cover %lld pages; the limit is %lld", num_pages, kMaxItems);
  const SlotRun first = num_pages ? runs[0] : SlotRun{};
  const i64 others = num_pages && runs.size() > 1 ? device.upload(to_bytes(&runs[1], (runs.size() - 1) * sizeof(SlotRun))) : 0;
  return make_tuple(&PyTuple_Type, make_tuple(segments_type, to_python(first.slots), first.count, others, i64(runs.size()), num_pages),
                    std::move(tensors));
}

Owned read_rows(Args args, Py_ssize_t) {
  Column rows = read_sequence("rows", args[0]);
  check_rows(rows, read_word(args[1]), args[2] == Py_True);
  return to_bytes(rows.data(), rows.size() * sizeof(i64));
}

Owned vector(Args args, Py_ssize_t) {
  auto [index, count, flat] = read_vector(PyUnicode_AsUTF8(args[1]), args[2], Device(args[0]));
  return make_tuple(&PyTuple_Type, to_python(index), count, std::move(flat));
}

Owned buffer_key(Args args, Py_ssize_t) {
  const i64 number = Device(args[0]).number;
  std::vector<i64> words;
  words.reserve(8 * PySequence_Fast_GET_SIZE(args[1]));
  for (Py_ssize_t k = 0; k < PySequence_Fast_GET_SIZE(args[1]); ++k) {
    Tensor tensor;
    if (!tensor.read(PySequence_Fast_GET_ITEM(args[1], k), number)) return to_python(Py_None);
    words.insert(words.end(), {tensor.address(), pack(tensor.dtype.code | tensor.dtype.bits << 8, tensor.ndim)});
    words.insert(words.end(), tensor.shape, tensor.shape + tensor.ndim);
    words.insert(words.end(), tensor.strides, tensor.strides + tensor.ndim);
  }
  return to_bytes(words.data(), words.size() * sizeof(i64));
}

Owned pack_words(Args args, Py_ssize_t) {
  i64 words[128];
  return to_bytes(words, (flatten(args[0], words, std::end(words)) - words) * sizeof(i64));
}

Owned address_of(Args args, Py_ssize_t) { return to_python(i64(PyBytes_AS_STRING(args[0]))); }

Owned copy_to(Args args, Py_ssize_t) {
  std::memcpy(pointer_to<void>(read_word(args[0])), PyBytes_AS_STRING(args[1]), PyBytes_GET_SIZE(args[1]));
  return to_python(Py_None);
}

Owned host(Args, Py_ssize_t) {
#if defined(__clang__)
  Owned compiler(PyUnicode_FromFormat("clang %d.%d.%d", __clang_major__, __clang_minor__, __clang_patchlevel__));
#else
  Owned compiler(PyUnicode_FromString("gcc " __VERSION__));
#endif
#if defined(__x86_64__)
  return make_tuple(&PyTuple_Type, std::move(compiler), i64(!!__builtin_cpu_supports("avx2")));
#else
  return make_tuple(&PyTuple_Type, std::move(compiler), i64(0));
#endif
}

// launch(blocks, arguments), like every back end's. The host has one block.
template <class Words, void (*kRun)(const Words&)>
Owned launch(Args args, Py_ssize_t) {
  kRun(read_words<Words>(args[1]));
  return to_python(Py_None);
}

template <Owned (*kFunction)(Args, Py_ssize_t)>
PyObject* from_python(PyObject*, Args args, Py_ssize_t count) {
  try {
    return kFunction(args, count).release();
  } catch (const Raised&) {
    return nullptr;
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  }
}

#define FP_METHOD(name, ...) {name, PyCFunction(reinterpret_cast<void (*)()>(from_python<__VA_ARGS__>)), METH_FASTCALL, nullptr},
#define FP_FUNCTION(name) FP_METHOD(#name, name)
#define FP_KERNEL(name) FP_METHOD("launch_" #name, launch<name##_args, run_##name>)
PyMethodDef methods[] = {FP_FUNCTION(plan) FP_FUNCTION(plan_segments) FP_FUNCTION(read_rows)
                         FP_FUNCTION(vector) FP_FUNCTION(buffer_key) FP_FUNCTION(pack_words) FP_FUNCTION(address_of)
                         FP_FUNCTION(copy_to) FP_FUNCTION(add_one) FP_FUNCTION(find_multiples)
                         FP_FUNCTION(find_reached) FP_FUNCTION(host) FP_EACH_KERNEL(FP_KERNEL) {}};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", nullptr, -1, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace
}  // namespace fusedpool

PyMODINIT_FUNC PyInit__native() try {
  fusedpool::import_types();
  fusedpool::Owned module(PyModule_Create(&fusedpool::definition));
  long verb = fusedpool::kExtend;
  for (const char* name : {"EXTEND", "DECODE", "RELEASE", "EVICT", "APPEND"}) PyModule_AddIntConstant(module.get(), name, verb++);
  return module.release();
} catch (const fusedpool::Raised&) {
  return nullptr;
}
