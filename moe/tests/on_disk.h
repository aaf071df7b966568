// A rig on the real machine.
#pragma once

#include "platform/platform.h"
#include "tests/rig.h"

namespace moe::test {

struct OnDisk {
    Rig start(std::vector<std::string> variables, Slots slots = Slots::Host) {
        return Rig(system_environment(), model, index, settings_of(std::move(variables)), slots);
    }

    const Folder folder;
    const ToyModel model;
    Index index = model.install(system_environment(), folder.path());
};

// Both ends of a real connection. Each system's folder of tests defines this.
std::pair<std::unique_ptr<Connection>, std::unique_ptr<Connection>> connected_pair();

}  // namespace moe::test
