// When slots are saved to the prompt store.
#pragma once

#include "os/system.h"
#include "server/prompt_store.h"

namespace moe {

class Keeper {
public:
    // `wake` has the server's loop run once.
    Keeper(std::vector<server_slot>& slots, uint64_t bound, const Contexts& contexts, PromptKey key,
           std::function<void()> wake)
        : store(environment_, bound, contexts, std::move(key)), slots_(slots) {
        alarm_ = environment_.start_worker("moe-prompt-due", [this, wake = std::move(wake)] {
            if (!idle_unsaved_) return Worker::kUntilWoken;
            wake();
            return kAlarmNs;
        });
    }

    ~Keeper() {
        alarm_.reset();
        store.writer().end_rest();
        const uint64_t until = environment_.now_ns() + kClosingNs;
        for (server_slot& slot : slots_) save(slot, until);
        store.close(until);
    }

    void save(server_slot& slot) { save(slot, environment_.now_ns() + kPatienceNs); }

    // A conversation's next turn drops no more than the end of the last prompt, and the answer to it.
    void replacing(server_slot& slot, const server_task* task, bool same_adapters) {
        const bool goes_on = task && task->params.cache_prompt && !task->is_stateless() && same_adapters &&
                             slot.task_prev &&
                             int(slot.prompt.tokens.get_common_prefix(task->tokens)) + kPromptEnding >=
                                 std::min(slot.task_prev->n_tokens(), slot.prompt.n_tokens());
        if (!goes_on) save(slot);
    }

    void before_batch() {
        int unsaved = 0;
        bool busy = false, overdue = false;
        for (server_slot& slot : slots_) {
            busy |= slot.is_processing();
            if (!slot.prompt.lineage || (slot.task && slot.task->is_child())) continue;
            if (slot.is_processing() && at_risk(slot)) save(slot);
            const uint64_t idle_ns = slot.is_processing() ? 0 : (ggml_time_us() - slot.t_last_used) * kMicrosecond;
            // An agent's next turn usually comes sooner, and would supersede the head.
            if (idle_ns > kIdleNs) store.begin_save(slot.id, slot.prompt);
            store.continue_save(slot.id, slot.prompt, 0);
            const bool left = slot.prompt.lineage && !store.writer().resting() &&
                              (slot.prompt.lineage->saving() || store.unsaved_tokens(slot.prompt) > 0);
            unsaved += left;
            overdue |= idle_ns > kOverdueNs && (left || (idle_ns < 2 * kOverdueNs && !store.writer().idle()));
        }
        store.writer().set_gentle(busy && !overdue);
        unsaved_ = unsaved + busy;
        if (!idle_unsaved_.exchange(unsaved && !busy) && idle_unsaved_) alarm_->wake();
    }

    int pending() { return unsaved_ + !store.writer().idle(); }

private:
    static constexpr uint64_t kIdleNs = kSecond, kOverdueNs = 4 * kSecond, kAlarmNs = 20 * kMillisecond;
    static constexpr uint64_t kClosingNs = 3 * kSecond, kPatienceNs = 30 * kSecond, kWithinPromptNs = 30 * kSecond;
    static constexpr int kPromptEnding = 8, kTokensAtRisk = 2048;

    // A prompt's batch that fails, as at SIGTERM, takes the whole slot with it.
    bool at_risk(const server_slot& slot) const {
        const Lineage& lineage = *slot.prompt.lineage;
        if (slot.state == SLOT_STATE_STARTED) return slot.task->n_tokens() - lineage.stored_tokens() >= kTokensAtRisk;
        return slot.state == SLOT_STATE_PROCESSING_PROMPT && environment_.now_ns() - lineage.saved_at > kWithinPromptNs;
    }

    void save(server_slot& slot, uint64_t until_ns) {
        if (slot.task && slot.task->is_child()) return;
        store.begin_save(slot.id, slot.prompt);
        store.continue_save(slot.id, slot.prompt, until_ns);
    }

    Environment& environment_ = system_environment();

public:
    PromptStore store;

private:
    std::vector<server_slot>& slots_;
    std::atomic<int> unsaved_{0};
    std::atomic<bool> idle_unsaved_{false};
    std::unique_ptr<Worker> alarm_;
};

}  // namespace moe
