// fusedpool.kernels._guard: the wrapper round every public pool call. In Python it costs 0.4 to 0.7 us more on an
// AMD EPYC:
//
//   with pool._core.lock:
//       try:
//           return (ranged if ranges.active else method)(pool, *args, **kwargs)
//       except KeyboardInterrupt:
//           pool._core.recover()
//           raise
#define PY_SSIZE_T_CLEAN
#include "objects.h"  // first, for Python.h

#include <structmember.h>

namespace fusedpool {
namespace {

struct Guarded {
  PyObject_HEAD
  vectorcallfunc call;
  PyObject *method, *ranged, *ranges, *dict, *weak_references;
};

#define FP_NAME(text) ([] { static PyObject* const name = PyUnicode_InternFromString(text); return name; }())

// Call `owner.name()` while an exception may be in flight, which stands unless this raises another.
bool call_aside(PyObject* owner, PyObject* name) {
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  const Owned result(PyObject_CallMethodNoArgs(owner, name));
  if (result) {
    PyErr_Restore(type, value, traceback);
  } else {
    for (PyObject* part : {type, value, traceback}) Py_XDECREF(part);
  }
  return bool(result);
}

PyObject* call(PyObject* self, PyObject* const* args, size_t count, PyObject* keywords) {
  const Guarded& guarded = *reinterpret_cast<Guarded*>(self);
  if (!PyVectorcall_NARGS(count)) return PyErr_Format(PyExc_TypeError, "this method must be called on a pool");
  const Owned core(PyObject_GetAttr(args[0], FP_NAME("_core")));
  const Owned lock(core ? PyObject_GetAttr(core.get(), FP_NAME("lock")) : nullptr);
  const Owned active(lock ? PyObject_GetAttr(guarded.ranges, FP_NAME("active")) : nullptr);
  if (!active || !Owned(PyObject_CallMethodNoArgs(lock.get(), FP_NAME("acquire")))) return nullptr;
  PyObject* function = PyObject_IsTrue(active.get()) ? guarded.ranged : guarded.method;
  Owned result(PyObject_Vectorcall(function, args, count, keywords));
  if (!result && PyErr_ExceptionMatches(PyExc_KeyboardInterrupt)) call_aside(core.get(), FP_NAME("recover"));
  return call_aside(lock.get(), FP_NAME("release")) ? result.release() : nullptr;
}

// Guarded(method, ranged, ranges). These live as long as their classes, so the collector need not know of them.
PyObject* create(PyTypeObject* type, PyObject* args, PyObject*) {
  PyObject *method, *ranged, *ranges;
  if (!PyArg_UnpackTuple(args, "Guarded", 3, 3, &method, &ranged, &ranges)) return nullptr;
  auto* guarded = reinterpret_cast<Guarded*>(type->tp_alloc(type, 0));
  if (!guarded) return nullptr;
  guarded->call = call;
  guarded->method = Py_NewRef(method);
  guarded->ranged = Py_NewRef(ranged);
  guarded->ranges = Py_NewRef(ranges);
  return reinterpret_cast<PyObject*>(guarded);
}

void destroy(PyObject* self) {
  const Guarded& guarded = *reinterpret_cast<Guarded*>(self);
  PyTypeObject* type = Py_TYPE(self);
  PyObject_ClearWeakRefs(self);
  for (PyObject* part : {guarded.method, guarded.ranged, guarded.ranges, guarded.dict}) Py_XDECREF(part);
  type->tp_free(self);
  Py_DECREF(type);
}

// as_method(guarded). A descriptor of our own would be a little faster, but torch.compile binds only kinds that it knows.
PyObject* as_method(PyObject*, PyObject* guarded) { return PyInstanceMethod_New(guarded); }

PyMethodDef functions[] = {{"as_method", as_method, METH_O, nullptr}, {}};
PyMemberDef members[] = {{"__vectorcalloffset__", T_PYSSIZET, offsetof(Guarded, call), READONLY, nullptr},
                         {"__dictoffset__", T_PYSSIZET, offsetof(Guarded, dict), READONLY, nullptr},
                         {"__weaklistoffset__", T_PYSSIZET, offsetof(Guarded, weak_references), READONLY, nullptr},
                         {}};
PyGetSetDef properties[] = {{"__dict__", PyObject_GenericGetDict, PyObject_GenericSetDict, nullptr, nullptr}, {}};
PyType_Slot slots[] = {{Py_tp_new, reinterpret_cast<void*>(create)},
                       {Py_tp_dealloc, reinterpret_cast<void*>(destroy)},
                       {Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)},
                       {Py_tp_members, members},
                       {Py_tp_getset, properties},
                       {}};
PyType_Spec spec = {"fusedpool.kernels._guard.Guarded", sizeof(Guarded), 0,
                    Py_TPFLAGS_DEFAULT | Py_TPFLAGS_IMMUTABLETYPE | Py_TPFLAGS_HAVE_VECTORCALL, slots};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_guard", nullptr, -1, functions, nullptr, nullptr, nullptr, nullptr};

}  // namespace
}  // namespace fusedpool

PyMODINIT_FUNC PyInit__guard() {
  using namespace fusedpool;
  Owned module(PyModule_Create(&definition));
  const Owned type(module ? PyType_FromSpec(&spec) : nullptr);
  return type && PyModule_AddObjectRef(module.get(), "Guarded", type.get()) == 0 ? module.release() : nullptr;
}
