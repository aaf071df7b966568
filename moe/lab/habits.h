#pragma once

#include "engine/plan/speed.h"
#include "lab/trace.h"

namespace moe {

// How a traced model routes. The trace must outlive the result.
Habits habits_of(const Trace& trace);

}  // namespace moe
