// Loops over the lengths of a server's batch. A decode step runs on caches that a forward pass has emptied, where each
// call into numpy or torch takes ten times as long as in a loop.
#pragma once
#include "sequence.h"  // first, for Python.h

#include <algorithm>

namespace fusedpool {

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
