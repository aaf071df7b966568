// Finds, among one folder's files, those that hold the start of a prompt. The folder is the only index, so servers can
// share it and the user can empty it.
#pragma once

#include <map>
#include <set>

#include "conversations/store/drive_work.h"
#include "conversations/store/prompt_file.h"

namespace moe {

struct Survey {
    // The first `shared` tokens from `cells` and its ancestors, and a head or a checkpoint, or null.
    struct Way {
        SharedPromptFile cells;
        int shared;
        SharedPromptFile state;
    };

    std::vector<Way> ways;
    std::map<uint64_t, SharedPromptFile> cells;  // that those name, by id
    std::string trouble;                         // with the first file that could not be used
};

class PromptTree {
public:
    PromptTree(Environment& environment, DriveWork& work, std::string folder)
        : environment_(environment), work_(work), folder_(std::move(folder)) {}

    // A head up to `reach` tokens past the shared ones is a way too: its window may still cover them.
    // `queued` must have been taken before the call. Throws an Error if the folder cannot be listed.
    Survey search(const Marks& prompt, int reach, const std::vector<SharedPromptFile>& queued);
    // Says what that error means for the file, and removes it if it is damaged. Empty for one that is just missing.
    std::string reject(const PromptFile& file, const std::exception& error);

private:
    struct Entry {
        SharedPromptFile file;
        bool read = false;
    };
    // A file's children are yet to be looked at. The prompt has `shared` tokens of `cells` and its ancestors.
    struct Branch {
        SharedPromptFile parent, cells;
        int shared;
    };

    void refresh(const std::vector<SharedPromptFile>& queued);
    SharedPromptFile header_of(uint64_t id, Survey& survey);

    Environment& environment_;
    DriveWork& work_;
    const std::string folder_;
    std::map<uint64_t, Entry> entries_;  // by id
    std::multimap<uint64_t, uint64_t> children_;
    std::set<uint64_t> unusable_;  // for good
};

}  // namespace moe
