// What the marker kernels share: the walk over chosen slots of many buffers, whatever their types and strides.
#pragma once
#include "arguments.h"

namespace fusedpool {

// Visit this thread's elements of one part of a buffer. Returns the sum of `visit(element, marker)`, plus one for
// each element of a slot past the buffer.
template <class Bits, class Visit>
FP_FN i64 visit_buffer(const Buffer buffer, Index slots, i64 count, i64 part, i64 parts, Visit visit) {
  // Each line goes to a team of threads that is just wide enough for it.
  int lanes = 1;
  while (lanes < kThreads && lanes < buffer.line_length) lanes *= 2;
  const int teams = kThreads / lanes, lane = thread_index() % lanes;
  i64 sum = 0;
  for (i64 task = part * teams + thread_index() / lanes; task < count * buffer.num_lines; task += parts * teams) {
    const i64 nth = buffer.num_lines == 1 ? task : task / buffer.num_lines, slot = slots[nth];
    if (slot < 0) continue;
    if (slot >= buffer.num_slots) {
      if (lane == 0) sum += buffer.line_length;
      continue;
    }
    const Bits marker =
        buffer.marker_stride < 0 ? Bits(buffer.marker) : pointer_to<const Bits>(buffer.marker)[nth * buffer.marker_stride];
    Bits* line = pointer_to<Bits>(buffer.address) + slot * buffer.slot_stride;
    line += (task - nth * buffer.num_lines) * buffer.line_stride;
    unsigned found = 0;
    for (i64 k = lane; k < buffer.line_length; k += lanes) found += visit(line + k * buffer.element_stride, marker);
    sum += found;
  }
  return sum;
}

template <class Visit>
FP_FN i64 visit_buffers(const i64* buffers, i64 num_buffers, Index slots, i64 count, Visit visit) {
  const i64 parts = greater(num_blocks() / num_buffers, 1);
  i64 sum = 0;
  for (i64 task = block_index(); task < num_buffers * parts; task += num_blocks()) {
    const Buffer buffer = reinterpret_cast<const Buffer*>(buffers)[task / parts];
    switch (buffer.element_size) {
      case 1: sum += visit_buffer<unsigned char>(buffer, slots, count, task % parts, parts, visit); break;
      case 2: sum += visit_buffer<unsigned short>(buffer, slots, count, task % parts, parts, visit); break;
      case 4: sum += visit_buffer<unsigned>(buffer, slots, count, task % parts, parts, visit); break;
      default: sum += visit_buffer<u64>(buffer, slots, count, task % parts, parts, visit);
    }
  }
  return sum;
}

}  // namespace fusedpool
