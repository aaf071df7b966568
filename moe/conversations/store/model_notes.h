// Says which model each folder of the prompt store belongs to, for pymoe/models/stored_prompts.py. A key is only a
// hash. The notes lie beside the store, where they count for no bound and keep no empty folder alive.
#pragma once

#include <set>

#include "engine/os/environment.h"

namespace moe {

struct NotedModel {
    std::string notes;  // their folder; empty for none
    std::string name, path;
};

class ModelNotes {
public:
    ModelNotes(Environment& environment, std::string root, NotedModel model, Log log)
        : environment_(environment), root_(std::move(root)), model_(std::move(model)), log_(std::move(log)) {}

    // Call it after each file, since the user may have cleared the store. A failure is only logged.
    void note(const std::string& folder);

private:
    void remove_stale();

    Environment& environment_;
    const std::string root_;
    const NotedModel model_;
    const Log log_;
    std::set<std::string> written_;
    bool complained_ = false;
};

}  // namespace moe
