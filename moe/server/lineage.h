// Which stored files hold a slot's state. It follows the state, and is dropped when anything else edits that.
//
// The same tokens come to other bits when they are computed in other batches, so a file is reused only if the state
// really came from it or went into it.
#pragma once

#include <algorithm>
#include <deque>

#include "common.h"
#include "server/prompt_file.h"

namespace moe {

struct Lineage {
    struct State {
        PromptFile file;
        bool lasting;  // at a user's message, where another conversation may branch off
        std::shared_ptr<const common_prompt_checkpoint> checkpoint = nullptr;
        std::shared_ptr<std::string> head = nullptr;
    };

    std::string folder;
    std::vector<PromptFile> cells = {};  // from the root, each without the marks that this state does not share
    std::vector<State> stored = {};
    std::deque<State> due = {};  // once the cells before them are stored
    int wanted = 0;              // tokens that the save under way is to cover
    int64_t saving_ns = 0;       // when it began, by the files' clock
    uint64_t saved_at = 0;

    int stored_tokens() const { return cells.empty() ? 0 : cells.back().first + int(cells.back().marks.size()); }
    bool saving() const { return stored_tokens() < wanted || (!due.empty() && due[0].file.first <= wanted); }

    void keep_stored(int tokens) {
        while (!cells.empty() && cells.back().first >= tokens) cells.pop_back();
        if (stored_tokens() > tokens) cells.back().marks.resize(tokens - cells.back().first);
        drop_after(stored, tokens);
    }
    void keep(int tokens) {
        keep_stored(tokens);
        drop_after(due, tokens);
        wanted = std::min(wanted, tokens);
    }

private:
    template <class States>
    static void drop_after(States& states, int tokens) {
        const auto later = [&](const State& state) { return state.file.first > tokens; };
        states.erase(std::remove_if(states.begin(), states.end(), later), states.end());
    }
};

}  // namespace moe
