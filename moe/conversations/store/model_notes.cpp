#include "conversations/store/model_notes.h"

#include <algorithm>
#include <utility>

namespace moe {
namespace {

constexpr const char* kFirstLine = "pymoe prompt model 1\n";

}  // namespace

void ModelNotes::note(const std::string& folder) try {
    const std::string path = model_.notes + folder.substr(root_.size());
    if (model_.notes.empty() || (written_.count(path) && environment_.exists(path))) return;
    std::string name = model_.name;
    std::replace(name.begin(), name.end(), '\n', ' ');
    environment_.replace(path, kFirstLine + name + "\n" + model_.path);
    written_.insert(path);
    remove_stale();
} catch (const std::exception& error) {
    if (!std::exchange(complained_, true))
        log_(std::string("pymoe list may not know whose these conversations are: ") + error.what());
}

void ModelNotes::remove_stale() {
    for (const std::string& name : environment_.list(model_.notes)) {
        const std::string key = name.substr(0, name.find('.'));  // another server's draft has a suffix
        if (!environment_.exists(root_ + "/" + key)) environment_.remove(model_.notes + "/" + name);
    }
}

}  // namespace moe
