// Slots share one context. Requests that do not fit beside the older ones wait, with their state parked on the drive.
// So does one whose prompt another slot is computing: it is usually that of a client who hung up and sent it again.
#pragma once

#include "server/parked_state.h"

namespace moe {

class Turns {
public:
    static constexpr int kFewestShared = 256;

    struct Server {
        std::vector<server_slot>& slots;
        int shared_context;  // 0 if each slot has its own
        bool may_share_cells;
        std::function<void(int tokens)> make_room;
        std::function<void(server_slot&, const std::string&)> fail;
    };

    explicit Turns(Server server) : server_(std::move(server)) {}

    void take() {
        std::vector<server_slot*> active, resuming;
        for (server_slot& slot : server_.slots) {
            const auto held = waiting_.find(slot.id);
            if (held != waiting_.end() && (!slot.task || slot.task->id != held->second.task)) waiting_.erase(held);
            if (slot.is_processing()) active.push_back(&slot);
        }
        if (active.size() < 2 && waiting_.empty()) return;
        std::sort(active.begin(), active.end(), [](auto* a, auto* b) { return a->task->id < b->task->id; });

        int64_t used = 0;
        bool queue_formed = false;
        for (server_slot* slot : active) {
            const bool joining = state_of(*slot) == SLOT_STATE_STARTED || waiting_.count(slot->id);
            // Room to generate in, or it would be parked at once.
            const int margin = joining ? std::min(1024, server_.shared_context / 16) : 0;
            const int needed = cells_needed(*slot);
            const bool crowded = server_.shared_context && used && needed &&
                                 (used + needed + margin > server_.shared_context || (joining && queue_formed));
            if (can_wait(*slot) && (crowded || has_twin(*slot, active))) {
                hold(*slot);
                queue_formed |= crowded;
                continue;
            }
            used += needed;
            if (waiting_.count(slot->id)) resuming.push_back(slot);
        }
        for (server_slot* slot : resuming) resume(*slot);
    }

    // Whether the slot's request may start from what has been computed elsewhere.
    static bool takes_over(const server_slot& slot) {
        const server_task& task = *slot.task;
        return (task.type == SERVER_TASK_TYPE_COMPLETION || task.type == SERVER_TASK_TYPE_INFILL) &&
               task.params.cache_prompt && !task.is_child() && task.n_tokens() < slot.n_ctx &&
               !lora_all_alora(slot.lora);
    }
    bool may_borrow(const server_slot& slot, const server_slot& lender) const {
        return server_.may_share_cells && takes_over(slot) && slot.task->params.n_cache_reuse == 0 &&
               are_lora_equal(slot.lora, lender.prompt.lora);
    }

private:
    struct Waiting {
        int task;
        slot_state state;
        server_prompt prompt = {};
        std::optional<ParkedState> parked = {};
    };

    slot_state state_of(const server_slot& slot) const {
        return waiting_.count(slot.id) ? waiting_.at(slot.id).state : slot.state;
    }
    const server_prompt& prompt_of(const server_slot& slot) const {
        return waiting_.count(slot.id) ? waiting_.at(slot.id).prompt : slot.prompt;
    }

    int cells_needed(const server_slot& slot) const {
        const int asked = slot.task->n_tokens(), held = prompt_of(slot).n_tokens();
        if (asked >= slot.n_ctx) return 0;  // it is about to be refused
        const int all = (state_of(slot) == SLOT_STATE_STARTED ? asked : std::max(asked, held)) + 1 +
                        (slot.can_speculate() ? kMostDrafted : 0);
        return slot.task->is_child() ? all - asked : all;  // its prompt's cells are its parent's
    }

    bool can_wait(const server_slot& slot) const {
        const server_task& task = *slot.task;
        if (state_of(slot) == SLOT_STATE_STARTED) return !task.is_child();
        return (task.type == SERVER_TASK_TYPE_COMPLETION || task.type == SERVER_TASK_TYPE_INFILL) && !task.is_child() &&
               !task.is_parent();
    }

    bool has_twin(const server_slot& slot, const std::vector<server_slot*>& active) const {
        if (state_of(slot) != SLOT_STATE_STARTED) return false;
        const server_tokens& wanted = slot.task->tokens;
        return std::any_of(active.begin(), active.end(), [&](const server_slot* other) {
            const bool computing = other->state == SLOT_STATE_STARTED || other->state == SLOT_STATE_PROCESSING_PROMPT;
            if (!computing || other->task->id >= slot.task->id || !takes_over(*other) || !may_borrow(slot, *other))
                return false;
            const size_t shared = wanted.get_common_prefix(other->task->tokens);
            return shared >= kFewestShared + wanted.get_common_prefix(prompt_of(slot).tokens) &&
                   2 * shared >= other->task->tokens.size();
        });
    }

    void hold(server_slot& slot) {
        if (waiting_.count(slot.id)) return;
        Waiting& waiting = waiting_.emplace(slot.id, Waiting{slot.task->id, slot.state}).first->second;
        try {
            if (slot.prompt.n_tokens()) waiting.parked.emplace(std::vector{slot.ctx_tgt, slot.ctx_dft}, slot.id);
            waiting.prompt = slot.prompt.clone();
        } catch (const Error& error) {
            if (!lose(slot, waiting, error)) return;
        }
        SLT_INF(slot, "waiting for its turn, with %d tokens parked\n", waiting.prompt.n_tokens());
        slot.prompt_clear();
        slot.state = SLOT_STATE_WAIT_OTHER;
    }

    void resume(server_slot& slot) {
        Waiting& waiting = waiting_.at(slot.id);
        slot.state = waiting.state;
        try {
            if (waiting.parked) {
                server_.make_room(waiting.prompt.n_tokens());
                waiting.parked->restore();
                slot.prompt = std::move(waiting.prompt);
            }
        } catch (const Error& error) {
            lose(slot, waiting, error);
        }
        waiting_.erase(slot.id);
    }

    // True if the request can go on, because it had yet to start.
    bool lose(server_slot& slot, const Waiting& waiting, const Error& error) {
        slot.prompt_clear();
        if (waiting.state == SLOT_STATE_STARTED) return true;
        server_.fail(slot, std::string("The context is full, and this request could not be parked: ") + error.what());
        return false;
    }

    static constexpr int kMostDrafted = 64;
    const Server server_;
    std::map<int, Waiting> waiting_;  // by slot
};

}  // namespace moe
