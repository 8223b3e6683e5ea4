// fusedpool.kernels._host: the kernels compiled for the host.
//
// Kernels take addresses as plain integers, which keeps torch out of the build. They trust them, so this module is
// private: kernels/arguments.py checks every tensor first.
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <cstring>

// The running kernel's stretch length, for skim.h. Kernels hold the GIL, so only one runs at a time.
static int stretch_length;
#define FP_STRETCH stretch_length

#include "../csrc/kernels.h"
#include "objects.h"

namespace fusedpool {
namespace {

// A kernel is inlined whole into its caller, so this caller makes a second build of it.
#if defined(__x86_64__)
#define FP_AVX2 __attribute__((target("avx2")))
bool has_avx2() { return __builtin_cpu_supports("avx2"); }
#else
#define FP_AVX2
bool has_avx2() { return false; }
#endif

template <class Args, void (*kKernel)(const Args&)>
FP_AVX2 void with_avx2(const Args& arguments) { kKernel(arguments); }

// launch(blocks, words), like every variant's. The host has one block.
template <class Args, void (*kKernel)(const Args&)>
PyObject* launch(PyObject* stretch, PyObject* const* args, Py_ssize_t count) {
  constexpr Py_ssize_t kWords = sizeof(Args) / sizeof(i64);
  if (count != 2 || !PyTuple_Check(args[1]) || PyTuple_GET_SIZE(args[1]) != kWords) {
    return PyErr_Format(PyExc_TypeError, "expected a block count and a tuple of %zd integers", kWords);
  }
  i64 words[kWords];
  if (!read_words(PySequence_Fast_ITEMS(args[1]), kWords, words)) return nullptr;
  Args arguments;
  std::memcpy(&arguments, words, sizeof arguments);
  stretch_length = int(PyLong_AsLong(stretch));
  kKernel(arguments);
  Py_RETURN_NONE;
}

#define FP_METHOD(name, Args) {#name, method(launch<Args, fusedpool::name>), METH_FASTCALL, nullptr},
#define FP_AVX2_METHOD(name, Args) \
  {#name "_avx2", method(launch<Args, with_avx2<Args, fusedpool::name>>), METH_FASTCALL, nullptr},
PyMethodDef baseline_kernels[] = {FP_EACH_KERNEL(FP_METHOD)};
PyMethodDef avx2_kernels[] = {FP_EACH_KERNEL(FP_AVX2_METHOD)};

// kernel(operation, avx2, stretch): one build of a kernel, bound to a stretch length.
PyObject* kernel(PyObject*, PyObject* args) {
  const char* operation;
  int avx2, stretch;
  if (!PyArg_ParseTuple(args, "spi", &operation, &avx2, &stretch)) return nullptr;
  if (avx2 && !has_avx2()) return PyErr_Format(PyExc_ValueError, "this CPU has no AVX2");
  if (stretch != 0 && stretch != 8 && stretch != 32 && stretch != 128) {
    return PyErr_Format(PyExc_ValueError, "there is no stretch length %d", stretch);
  }
  for (PyMethodDef& baseline : baseline_kernels) {
    if (std::strcmp(baseline.ml_name, operation)) continue;
    const Owned length(PyLong_FromLong(stretch));
    return length ? PyCFunction_New(avx2 ? avx2_kernels + (&baseline - baseline_kernels) : &baseline, length.get()) : nullptr;
  }
  return PyErr_Format(PyExc_ValueError, "there is no kernel %s", operation);
}

PyObject* supports_avx2(PyObject*, PyObject*) { return PyBool_FromLong(has_avx2()); }

PyObject* compiler(PyObject*, PyObject*) {
#if defined(__clang__)
  return PyUnicode_FromFormat("clang %d.%d.%d", __clang_major__, __clang_minor__, __clang_patchlevel__);
#else
  return PyUnicode_FromString("gcc " __VERSION__);
#endif
}

PyMethodDef methods[] = {
    {"kernel", kernel, METH_VARARGS, nullptr},
    {"has_avx2", supports_avx2, METH_NOARGS, nullptr},
    {"compiler", compiler, METH_NOARGS, nullptr},
    {nullptr, nullptr, 0, nullptr},
};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_host", nullptr, 0, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace
}  // namespace fusedpool

PyMODINIT_FUNC PyInit__host() { return PyModuleDef_Init(&fusedpool::definition); }
