// What a decode step does for every request of a server's batch. It runs on caches that a forward pass has emptied,
// where each call into numpy or torch takes ten times as long as in a loop.
#pragma once
#include "sequence.h"  // first, for Python.h

#include <structmember.h>

#include <algorithm>

namespace fusedpool {

// An attribute in instance dicts that are laid out alike. Its place in the last spares a visit to the next's hash index.
struct Field {
  PyObject* name;
  Py_ssize_t place = 0;

  PyObject* in(PyObject* dict) {
    PyObject *key, *value;
    if (Py_ssize_t next = place; PyDict_Next(dict, &next, &key, &value) && key == name) return value;
    for (Py_ssize_t next = 0; PyDict_Next(dict, &next, &key, &value);) {
      if (key != name && !(PyUnicode_Check(key) && PyUnicode_Compare(key, name) == 0)) continue;
      place = next - 1;
      return value;
    }
    raise(PyExc_AttributeError, "a request has no attribute %R of its own", name);
  }
};

// Where `object` keeps the value of one of its class's `__slots__`.
inline PyObject*& slot_of(PyObject* object, PyObject* descriptor) {
  if (Py_IS_TYPE(descriptor, &PyMemberDescr_Type) && PyObject_TypeCheck(object, PyDescr_TYPE(descriptor))) {
    const PyMemberDef& member = *reinterpret_cast<PyMemberDescrObject*>(descriptor)->d_member;
    PyObject*& value = *reinterpret_cast<PyObject**>(reinterpret_cast<char*>(object) + member.offset);
    if (member.type == T_OBJECT_EX && value) return value;
  }
  raise(PyExc_TypeError, "%R is not a slot that this %s has set", descriptor, Py_TYPE(object)->tp_name);
}

// It goes straight to each instance's dict and slots: through getattr and setattr, it is slower than a Python loop.
// Each pass fetches ahead what the next will read, since these objects are scattered and cold.
inline Owned count_up(PyObject* const* args, Py_ssize_t num_args) {
  const Owned objects(PySequence_Fast(args[0], "count_up takes a list"));
  const Py_ssize_t count = PySequence_Fast_GET_SIZE(objects.get());
  std::vector<Owned> dicts;
  dicts.reserve(count);
  for (Py_ssize_t k = 0; k < count; ++k) {
    dicts.emplace_back(PyObject_GenericGetDict(PySequence_Fast_GET_ITEM(objects.get(), k), nullptr));
  }
  std::vector<PyObject*> owns(count), parts(num_args > 2 ? count : 0);
  Field own{args[1]}, inner{args[num_args > 2 ? 2 : 1]};
  for (Py_ssize_t k = 0; k < count; ++k) {
    __builtin_prefetch(owns[k] = own.in(dicts[k].get()));
    if (num_args > 2) __builtin_prefetch(parts[k] = inner.in(dicts[k].get()));
  }
  for (PyObject* part : parts) __builtin_prefetch(slot_of(part, args[3]));
  Owned counts(PyList_New(count));
  for (Py_ssize_t k = 0; k < count; ++k) {
    PyList_SET_ITEM(counts.get(), k, to_python(read_word(owns[k]) + 1).release());
  }
  for (Py_ssize_t k = 0; k < count; ++k) {
    if (PyDict_SetItem(dicts[k].get(), args[1], PyList_GET_ITEM(counts.get(), k)) < 0) throw Raised{};
  }
  for (PyObject* part : parts) {
    PyObject* grown = nullptr;
    i64 last = 0;
    for (Py_ssize_t nth = 3; nth < num_args; ++nth) {
      PyObject*& slot = slot_of(part, args[nth]);
      const i64 value = read_word(slot);
      grown = grown && value == last ? Py_NewRef(grown) : to_python(value + 1).release();  // Equal counters share one int.
      last = value;
      Py_SETREF(slot, grown);
    }
  }
  return counts;
}

inline Owned add_one(PyObject* const* args, Py_ssize_t) {
  const Column lens = read_sequence("lens", args[0]);
  std::transform(lens.begin(), lens.end(), pointer_to<i64>(read_word(args[1])), [](i64 length) { return length + 1; });
  return to_python(Py_None);
}

template <class Holds>
Owned places_where(size_t count, Holds holds) {
  Owned places(PyList_New(0));
  for (size_t k = 0; k < count; ++k) {
    if (holds(k) && PyList_Append(places.get(), to_python(i64(k)).get()) < 0) throw Raised{};
  }
  return places;
}

inline Owned find_multiples(PyObject* const* args, Py_ssize_t) {
  const Column lens = read_sequence("lens", args[0]);
  const unsigned ahead = read_word(args[1]), step = read_word(args[2]);
  return places_where(lens.size(), [&](size_t k) { return (unsigned(lens[k]) + ahead) % step == 0; });
}

inline Owned find_reached(PyObject* const* args, Py_ssize_t) {
  const Column lens = read_sequence("lens", args[0]), rows = read_sequence("rows", args[1]);
  const Column limits = read_sequence("limits", args[2]);
  if (rows.size() < lens.size() || find_outside(rows, 0, limits.size() - 1) >= 0) raise(PyExc_ValueError, "a row has no limit");
  return places_where(lens.size(), [&](size_t k) { return lens[k] >= limits[rows[k]]; });
}

}  // namespace fusedpool
