// What upstream's patched hub client calls.
#pragma once

#include "json.h"
#include "log.h"

namespace moe {

// A repository's branches. Some mirrors of the hub have no such list, and name only the commit of a revision.
template <class Get>
common_json ask_for_branches(const std::string& repository_url, Get get) try {
    return get(repository_url + "/refs");
} catch (const std::runtime_error& error) {
    if (std::string_view(error.what()).find("(40") == std::string_view::npos) throw;
    LOG_WRN("the hub lists no branches (%s), so asking for main\n", error.what());
    const common_json main = {{"name", "main"}, {"targetCommit", get(repository_url + "/revision/main").at("sha")}};
    return {{"branches", common_json::array({main})}};
}

}  // namespace moe
