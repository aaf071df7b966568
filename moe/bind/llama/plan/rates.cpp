#include "bind/llama/plan/rates.h"

#include "engine/base/paths.h"
#include "platform/platform.h"

namespace moe {
namespace {

constexpr int kVersion = 1;
constexpr uint64_t kLargestFile = MiB;

std::optional<double> rate_in(const Json& known, const std::string& key, const char* name) {
    const auto entry = known.find(key);
    if (entry == known.end() || !entry->contains(name) || !entry->at(name).is_number()) return {};
    const double rate = entry->at(name);
    return rate >= 1 ? std::optional(rate) : std::nullopt;
}

}  // namespace

RememberedRates::RememberedRates() {
    try {
        const SharedFile file = system_environment().open(system_environment().cache_folder() + "/rates.json");
        const Json all = Json::parse(file->read(0, std::min(file->size(), kLargestFile)));
        if (all.at("version") == kVersion) known_ = all.at("rates");
    } catch (const std::exception&) {  // the plan then says that its rates are nominal
    }
}

void RememberedRates::recall(Rates& rates) const {
    rate_fields(rates, [&](const char* name, double& rate) {
        const std::optional<double> known = rate_in(known_, rates.key, name);
        rates.measured |= known.has_value();
        rate = known.value_or(rate);
    });
}

std::optional<double> RememberedRates::drive(const std::string& key) const {
    return rate_in(known_, key, "drive_rate");
}

// The system may number its drives anew at each start, so it is the topmost folder on the same one.
std::string drive_key(const std::string& path) {
    Environment& environment = system_environment();
    const auto device = [&](const std::string& each) { return environment.status(each).value_or(FileStatus()).device; };
    std::string top = with_forward_slashes(environment.absolute(path));
    for (size_t end; (end = top.rfind('/')) != top.npos && device(top.substr(0, end + 1)) == device(path);)
        top.resize(end);
    return Json::parse(text_of("drive " + top + "/"));  // as it comes back from the file, if it is not UTF-8
}

}  // namespace moe
