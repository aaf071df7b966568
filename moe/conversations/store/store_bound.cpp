#include "conversations/store/store_bound.h"

#include <algorithm>
#include <cinttypes>

namespace moe {
namespace {

constexpr uint64_t kRecountNs = 60 * kSecond, kAbandonedNs = 3600 * kSecond;
constexpr const char* kTemporaryName = "writing-";

}  // namespace

std::string StoreBound::temporary_path(const PromptFile& file) {
    return file.folder + format("/%s%016" PRIx64, kTemporaryName, file.id);
}

std::vector<StoreBound::Found> StoreBound::count() {
    std::vector<Found> found;
    for (const std::string& key : environment_.list(root_)) {
        const std::string folder = root_ + "/" + key;
        for (const std::string& name : environment_.list(folder)) {
            const std::optional<FileStatus> status = environment_.status(folder + "/" + name);
            if (!status || !status->regular) continue;
            const uint64_t today = environment_.date_ns();
            if (name.rfind(kTemporaryName, 0) == 0 && minus(today, status->modified_ns) > kAbandonedNs)
                environment_.remove(folder + "/" + name);
            // After the clock has been set back, those from the future would never leave.
            const uint64_t time_ns = status->modified_ns > today + kRecountNs ? 0 : status->modified_ns;
            if (PromptFile::named(folder, name)) found.push_back({time_ns, status->size, folder, name});
        }
    }
    stored_bytes_ = 0;
    for (const Found& file : found) stored_bytes_ += file.bytes;
    counted_at_ = environment_.now_ns();
    return found;
}

bool StoreBound::make_room(uint64_t bytes, uint64_t time_ns) {
    const auto fits = [&](uint64_t most) { return stored_bytes_ + bytes <= most; };
    if (!counted_at_ || environment_.now_ns() > counted_at_ + kRecountNs || !fits(bound_)) {
        std::vector<Found> found = count();
        std::sort(found.begin(), found.end(), [](const Found& a, const Found& b) { return a.time_ns < b.time_ns; });
        // A little more than it must, so that the next files need no such search.
        const uint64_t aim = fits(bound_) ? bound_ : bound_ - bound_ / 64;
        for (auto file = found.begin(); file != found.end() && !fits(aim) && file->time_ns < time_ns; ++file) {
            environment_.remove(file->folder + "/" + file->name);
            environment_.remove(file->folder);
            stored_bytes_ -= file->bytes;
        }
    }
    if (!fits(bound_)) return false;
    stored_bytes_ += bytes;
    return true;
}

}  // namespace moe
