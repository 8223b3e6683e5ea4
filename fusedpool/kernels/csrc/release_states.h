#pragma once
#include "commit.h"

namespace fusedpool {

FP_FN void release_states(const Call& call, const Entries& entries) { commit(call, entries); }

}  // namespace fusedpool
