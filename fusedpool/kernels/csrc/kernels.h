// Every kernel, for those who build them all: the host extension and the race checker.
#pragma once
#include "alloc.h"
#include "count_mismatches.h"
#include "decode.h"
#include "evict.h"
#include "extend.h"
#include "fill_slots.h"
#include "free.h"
#include "free_segments.h"
#include "free_window.h"
#include "release.h"
#include "remap.h"
#include "translate.h"

#define FP_EACH_KERNEL(X)         \
  X(alloc, AllocArgs)             \
  X(extend, ExtendArgs)           \
  X(decode, DecodeArgs)           \
  X(release, RangeArgs)           \
  X(evict, RangeArgs)             \
  X(free, SlotArgs)               \
  X(free_window, SlotArgs)        \
  X(free_segments, SegmentArgs)   \
  X(remap, RemapArgs)             \
  X(translate, TranslateArgs)     \
  X(fill_slots, MarkerArgs)       \
  X(count_mismatches, MarkerArgs)
