// Finds, among one folder's files, those that hold the start of a prompt. The folder is the only index, so servers can
// share it and the user can empty it.
#pragma once

#include <functional>
#include <map>
#include <set>

#include "server/prompt_file.h"

namespace moe {

class PromptTree {
public:
    // A way to start: the first `shared` tokens from `cells` and its ancestors, and a head or a checkpoint, or null.
    using Visit = std::function<void(const PromptFile& cells, int shared, const PromptFile* state)>;

    PromptTree(std::string folder, Log log) : folder_(std::move(folder)), log_(std::move(log)) {}

    void refresh(const std::vector<PromptFile>& queued);
    // A head up to `reach` tokens past the shared ones is visited too: its window may still cover them.
    void search(const Marks& prompt, int reach, const Visit& visit);
    // From the root.
    std::vector<PromptFile> path_to(const PromptFile& file) const;
    // With one log line for the first of a search.
    void reject(const PromptFile& file, const std::exception& cause, bool remove);

private:
    struct Entry {
        PromptFile file;
        bool read = false;
    };
    struct Search {
        const Marks& prompt;
        int reach;
        const Visit& visit;
    };

    void descend(const Search& search, uint64_t parent, const PromptFile* cells, int shared);

    const std::string folder_;
    const Log log_;
    std::map<uint64_t, Entry> entries_;  // by id
    std::multimap<uint64_t, uint64_t> children_;
    std::set<uint64_t> rejected_;
    bool complained_ = false;
};

}  // namespace moe
