// Every kernel, for those who build them all: the host extension and the race checker.
#pragma once
#include "acquire.h"
#include "alloc.h"
#include "append.h"
#include "commit.h"
#include "count_mismatches.h"
#include "decode.h"
#include "donate.h"
#include "evict.h"
#include "extend.h"
#include "fill_slots.h"
#include "free.h"
#include "free_segments.h"
#include "free_window.h"
#include "held.h"
#include "release.h"
#include "release_states.h"
#include "remap.h"
#include "step.h"
#include "track.h"
#include "translate.h"

#define FP_EACH_KERNEL(X)         \
  X(alloc, AllocArgs)             \
  X(extend, ExtendArgs)           \
  X(decode, DecodeArgs)           \
  X(append, AppendArgs)           \
  X(step, StepArgs)               \
  X(release, RangeArgs)           \
  X(evict, RangeArgs)             \
  X(free, SlotArgs)               \
  X(free_window, SlotArgs)        \
  X(free_segments, SegmentArgs)   \
  X(remap, RemapArgs)             \
  X(acquire, StateArgs)           \
  X(track, StateArgs)             \
  X(commit, StateArgs)            \
  X(donate, StateArgs)            \
  X(release_states, StateArgs)    \
  X(held, StateArgs)              \
  X(translate, TranslateArgs)     \
  X(fill_slots, MarkerArgs)       \
  X(count_mismatches, MarkerArgs)
