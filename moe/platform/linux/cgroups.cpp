#include "platform/linux/cgroups.h"

#include <algorithm>
#include <fstream>

#include "engine/base/text.h"

namespace moe {

std::vector<Cgroup> cgroups(const std::string& root, const std::string& controller) {
    namespace fs = std::filesystem;
    std::vector<Cgroup> found;
    std::ifstream groups(root + "/proc/self/cgroup");
    for (std::string line; std::getline(groups, line);) {
        const auto fields = split(line, ':');
        if (fields.size() < 3) continue;
        const auto controllers = split(fields[1], ',');
        const bool v2 = fields[1].empty();
        if (!v2 && std::count(controllers.begin(), controllers.end(), controller) == 0) continue;
        fs::path folder = root + "/sys/fs/cgroup" + (v2 ? "" : "/" + controller);
        found.push_back({folder, v2});
        for (const fs::path& step : fs::path(line.substr(fields[0].size() + fields[1].size() + 2)).relative_path())
            found.push_back({folder /= step, v2});
    }
    return found;
}

}  // namespace moe
