// A rig on a virtual machine of its own.
#pragma once

#include "tests/rig.h"
#include "tests/virtual_machine.h"

namespace moe::test {

struct Simulated {
    explicit Simulated(ToyModel toy = ToyModel()) : model(std::move(toy)), index(model.install(machine)) {}

    Rig start(std::vector<std::string> variables, Slots slots = Slots::Host) {
        return Rig(machine, model, index, settings_of(std::move(variables)), slots);
    }

    // The time of a random token, once the cache and the predictor have settled.
    double time_a_token(Rig& rig, float drift = 0) {
        std::minstd_rand random;
        uint64_t start = 0;
        for (int token = 0; token < 80; ++token) {
            if (token == 40) start = machine.now_ns();
            REQUIRE(rig.run_random(random, 1, drift) > 0);
        }
        return (machine.now_ns() - start) / 40.0;
    }

    VirtualMachine machine;
    const ToyModel model;
    const Index index;
};

}  // namespace moe::test
