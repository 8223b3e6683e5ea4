// What the marker kernels share: the walk over chosen slots of many buffers, whatever their types and strides.
#pragma once
#include "runs.h"

namespace fusedpool {

// A buffer as [num_slots, num_lines, line_length] elements. Steps are in bytes.
struct Buffer {
  i64 address, num_slots, slot_step, num_lines, line_step, line_length, element_step, element_size;
  i64 marker;       // the marker's bits, or the address of one marker per slot
  i64 marker_step;  // -1 where `marker` holds the bits
};

struct MarkerArgs {
  i64 buffers;  // [num_buffers] Buffer
  i64 num_buffers;
  Index slots;  // [count]
  i64 count;
  i64 total;  // [] int64, added to; unused by a fill
};

// Visit this thread's elements of one part of a buffer. Returns the sum of `visit(element, marker)`, plus one for
// each element of a slot past the buffer.
template <class Bits, class Visit>
FP_FN i64 visit_buffer(const MarkerArgs& args, const Buffer buffer, i64 part, i64 parts, Visit visit) {
  // Each line goes to a team of threads that is just wide enough for it.
  int lanes = 1;
  while (lanes < kThreads && lanes < buffer.line_length) lanes *= 2;
  const int teams = kThreads / lanes, lane = thread_index() % lanes;
  i64 sum = 0;
  for (i64 task = part * teams + thread_index() / lanes; task < args.count * buffer.num_lines; task += parts * teams) {
    const i64 nth = buffer.num_lines == 1 ? task : task / buffer.num_lines, slot = args.slots[nth];
    if (slot < 0) continue;
    if (slot >= buffer.num_slots) {
      if (lane == 0) sum += buffer.line_length;
      continue;
    }
    const Bits marker =
        buffer.marker_step < 0 ? Bits(buffer.marker) : *pointer_to<const Bits>(buffer.marker + nth * buffer.marker_step);
    const i64 line = buffer.address + slot * buffer.slot_step + (task - nth * buffer.num_lines) * buffer.line_step;
    if (buffer.line_length == 1) {
      sum += visit(pointer_to<Bits>(line), marker);
    } else if (kSerial && buffer.element_step == sizeof(Bits) && buffer.line_length < 1 << 30) {
      int found = 0;  // A known step and a narrow sum let the host vectorise.
      for (i64 k = 0; k < buffer.line_length; ++k) found += visit(pointer_to<Bits>(line) + k, marker);
      sum += found;
    } else {
      for (i64 k = lane; k < buffer.line_length; k += lanes) {
        sum += visit(pointer_to<Bits>(line + k * buffer.element_step), marker);
      }
    }
  }
  return sum;
}

template <class Visit>
FP_FN i64 visit_buffers(const MarkerArgs& args, Visit visit) {
  const i64 parts = greater(num_blocks() / args.num_buffers, 1);
  i64 sum = 0;
  for (i64 task = block_index(); task < args.num_buffers * parts; task += num_blocks()) {
    const Buffer buffer = pointer_to<const Buffer>(args.buffers)[task / parts];
    switch (buffer.element_size) {
      case 1: sum += visit_buffer<unsigned char>(args, buffer, task % parts, parts, visit); break;
      case 2: sum += visit_buffer<unsigned short>(args, buffer, task % parts, parts, visit); break;
      case 4: sum += visit_buffer<unsigned>(args, buffer, task % parts, parts, visit); break;
      default: sum += visit_buffer<u64>(args, buffer, task % parts, parts, visit);
    }
  }
  return sum;
}

}  // namespace fusedpool
