// What `pymoe` has measured of this machine, and remembers in its cache folder. docs/dev/planner.md has the format.
#pragma once

#include "engine/base/json.h"
#include "engine/plan/machine.h"

namespace moe {

// Calls `each(name, field)` for the rates that a description or a measurement holds.
template <class Described, class Each>
void rate_fields(Described& rates, Each each) {
    each("memory_rate", rates.memory_rate);
    each("compute_rate", rates.compute_rate);
    each("batch_rate", rates.batch_rate);
    each("attention_rate", rates.attention_rate);
    each("bus_rate", rates.bus_rate);
}

class RememberedRates {
public:
    // A file that cannot be read counts as empty, and the next measurement replaces it.
    RememberedRates();

    // Replaces them, if their key has been measured.
    void recall(Rates& rates) const;
    std::optional<double> drive(const std::string& key) const;

private:
    Json known_;
};

// For the drive that holds this file.
std::string drive_key(const std::string& path);

}  // namespace moe
