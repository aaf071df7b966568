// Which stored files hold a seat's state, and which are still to be written.
//
// The same tokens come to other bits when they are computed in other batches, so a file is reused only if the state
// really came from it or went into it.
#pragma once

#include <algorithm>
#include <climits>
#include <deque>

#include "conversations/seat.h"

namespace moe {

struct Lineage {
    struct Cells {
        SharedPromptFile file;
        int end;  // of the tokens that this state shares with it
    };
    struct Stored {
        SharedPromptFile file;
        bool lasting;  // at a user's message, where another conversation may branch off
    };
    // A head that has been copied, or else a checkpoint.
    struct Due {
        int tokens;
        bool lasting;
        std::shared_ptr<const StateBytes> head;
        Checkpoint checkpoint;
    };
    struct Wait {
        uint64_t since_ns, writers_busy_ns;
        bool stands = true;  // somebody has asked since the last round
    };

    std::string folder;
    std::vector<Cells> cells = {};  // from the root
    std::vector<Stored> states = {};
    std::deque<Due> due = {};  // in order, each once the cells before it are queued

    bool to_be_stored = true;  // as its last request says
    int sound = INT_MAX;       // from this token on, the state is not what computing it gives
    bool told = false;         // the log says that it is not stored whole

    int wanted = 0;        // tokens that the last save was to cover
    bool saving = false;   // some of those are yet to be queued
    uint64_t date_ns = 0;  // of that save
    uint64_t saved_at = 0;
    std::optional<Wait> wait = {};  // of whoever needs that save queued
    int given_up_at = -1;           // the tokens that it had when its last chance of a save ended

    int stored_tokens() const { return cells.empty() ? 0 : cells.back().end; }

    std::vector<SharedPromptFile> files() const {
        std::vector<SharedPromptFile> all;
        for (const Cells& each : cells) all.push_back(each.file);
        for (const Stored& each : states) all.push_back(each.file);
        return all;
    }

    void keep_stored(int tokens) {
        while (!cells.empty() && cells.back().file->first >= tokens) cells.pop_back();
        if (stored_tokens() > tokens) cells.back().end = tokens;
        erase_if(states, [&](const Stored& state) { return state.file->first > tokens; });
    }

    void keep(int tokens) {
        keep_stored(tokens);
        erase_if(due, [&](const Due& state) { return state.tokens > tokens; });
        wanted = std::min(wanted, tokens);
    }

    template <class Items, class Predicate>
    static void erase_if(Items& items, Predicate matches) {
        items.erase(std::remove_if(items.begin(), items.end(), matches), items.end());
    }
};

}  // namespace moe
