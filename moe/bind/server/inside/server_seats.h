// conversations/seat.h's Seats, over upstream's server.
#pragma once

#include "bind/server/inside/slot_seat.h"

namespace moe {

class ServerSeats final : public Seats {
public:
    ServerSeats(server_context_impl& server, bool stores)
        : server_(server),
          contexts_{server.ctx_tgt, server.ctx_dft, server.spec.get(), server.params_base.swa_full,
                    server.n_swa_reuse} {
        if (stores) {
            key_.emplace(server.params_base, *server.ctx_tgt, server.ctx_dft);
            const SlotState state(contexts_, 0);
            kind_ = {state.divisible(), state.has_head()};
            if (kind_.has_head && (contexts_.window || !kind_.divisible))
                kind_.reach = contexts_.window + int(llama_n_ubatch(contexts_.target)) + kReachMargin;
        }
        for (server_slot& slot : server.slots) all_.push_back(&seats_.emplace_back(server, slot, contexts_, key_));
    }

    SlotSeat& of(const server_slot& slot) { return seats_.at(slot.id); }
    const Contexts& contexts() const { return contexts_; }

    const std::vector<Seat*>& all() const override { return all_; }
    int shared_cells() const override {
        const bool grows = llama_get_memory(server_.ctx_tgt) && !llama_model_is_recurrent(server_.model_tgt);
        return server_.params_base.kv_unified && grows ? server_.n_ctx : 0;
    }
    StateKind kind() const override { return kind_; }
    bool purge_idle() override { return server_.try_clear_idle_slots(); }
    void offer_again(const Seat& seat) override { server_.queue_tasks.pop_deferred_task(seat.number()); }

    // The queue offers again only what it has deferred itself.
    void hold(server_task&& task) {
        const std::lock_guard lock(server_.queue_tasks.mutex_tasks);
        task.deferred = false;
        server_.queue_tasks.queue_tasks_deferred.push_back(std::move(task));
    }
    void offer_all_again() override {
        server_queue& queue = server_.queue_tasks;
        const std::lock_guard lock(queue.mutex_tasks);
        std::deque<server_task>& waiting = queue.queue_tasks_deferred;
        const auto held =
            std::stable_partition(waiting.begin(), waiting.end(), [](auto& task) { return task.deferred; });
        queue.queue_tasks.insert(queue.queue_tasks.begin(), std::make_move_iterator(held),
                                 std::make_move_iterator(waiting.end()));
        waiting.erase(held, waiting.end());
    }

    // The loop holds the queue's lock while it unloads the model, and so while it waits for the caller's thread to end.
    void wake() override {
        server_queue& queue = server_.queue_tasks;
        std::unique_lock lock(queue.mutex_tasks, std::defer_lock);
        while (!lock.try_lock()) {
            if (closing_) return;
            std::this_thread::yield();
        }
        queue.queue_tasks.emplace_back(SERVER_TASK_TYPE_NEXT_RESPONSE).id = queue.id++;
        queue.time_last_task = ggml_time_ms();
        queue.condition_tasks.notify_all();
    }
    void close() { closing_ = true; }

    bool passes_once() const override { return moe::passes_once(*contexts_.target); }
    bool can_step_aside() const override { return moe::can_step_aside(*contexts_.target); }
    int most_guest_tokens() const override { return int(std::min(kMostGuestPrompt, llama_n_ubatch(contexts_.target))); }
    uint64_t waited_ns() const override { return moe::waited_ns(*server_.model_tgt); }

private:
    static constexpr int kReachMargin = 256;  // a window's cells are padded to that

    server_context_impl& server_;
    const Contexts contexts_;
    std::optional<PromptKey> key_;
    StateKind kind_;
    std::deque<SlotSeat> seats_;
    std::vector<Seat*> all_;
    std::atomic<bool> closing_ = false;
};

}  // namespace moe
