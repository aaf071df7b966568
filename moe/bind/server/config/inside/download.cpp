// Upstream's download.cpp, whose rules are private to it, and repository.h's definitions.
#include <download.cpp>

#include "bind/server/config/repository.h"

namespace moe {

RepositoryChoice choose_files(const std::vector<std::string>& names, const std::string& tag, const std::string& file) {
    hf_cache::hf_files files(names.size());
    for (size_t i = 0; i < names.size(); ++i) files[i].path = names[i];
    const auto place = [&](const std::string& name) {
        const auto found = std::find(names.begin(), names.end(), name);
        return found == names.end() ? -1 : int(found - names.begin());
    };
    const int first = place(file.empty() ? find_best_model(files, tag).path : file);
    RepositoryChoice choice;
    if (first < 0) return choice;
    for (const hf_cache::hf_file& shard : get_split_files(files, files[first]))
        choice.shards.push_back(place(shard.path));
    choice.projector = place(find_best_sibling(files, names[first], "mmproj").path);
    choice.mtp = place(find_best_sibling(files, names[first], "mtp-", tag).path);
    return choice;
}

bool is_model_file(const std::string& name) {
    return gguf_filename_is_model(name);
}

}  // namespace moe
