// Between one model's plan and the memory that several share. `devices` names the pools.
#pragma once

#include "engine/plan/plan.h"
#include "engine/plan/sharing.h"

namespace moe {

// Of this machine's own pools: a worker's memory is not shared.
PoolBytes room_of(const Machine& machine, const std::vector<std::string>& devices);
// The machine with that much in each pool that is named.
Machine with_room(Machine machine, const std::vector<std::string>& devices, const PoolBytes& room);

Needs needs_of(const Machine& machine, const std::vector<std::string>& devices, const Wishes& wishes,
               const Measure& measure);

}  // namespace moe
