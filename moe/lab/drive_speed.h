// Random reads of the settings' size and depth, through the reader that streams experts.
#pragma once

#include "engine/os/environment.h"

namespace moe {

struct DriveSpeed {
    double bytes_per_s;
    std::string engine;
    bool direct;
};

DriveSpeed measure_drive(Environment& environment, const SharedFile& file, const Settings& settings, double seconds,
                         const Log& log);

}  // namespace moe
