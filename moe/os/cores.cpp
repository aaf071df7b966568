#include "os/cores.h"

#include <sched.h>

#include <algorithm>
#include <fstream>

#include "os/cgroups.h"

namespace moe {

int usable_cores(const std::string& root) {
    cpu_set_t allowed;
    double cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : CPU_SETSIZE;
    for (const Cgroup& group : cgroups(root, "cpu")) {
        double quota = 0, period = 0;
        std::ifstream(group.folder / (group.v2 ? "cpu.max" : "cpu.cfs_quota_us")) >> quota >> period;
        if (!group.v2) std::ifstream(group.folder / "cpu.cfs_period_us") >> period;
        if (quota > 0 && period > 0) cores = std::min(cores, quota / period);
    }
    return std::max(1, int(cores));  // a thread that is throttled holds all the others up
}

}  // namespace moe
