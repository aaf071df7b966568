// Runs the server's loop for a batch's guests, from within that batch.
#pragma once

#include "bind/server/inside/slot_seat.h"
#include "bind/upstream_size.h"
#include "conversations/conversations.h"

namespace moe {

MOE_ASSERT_SIZE(server_queue, 520,
                "compare stop_yielding() with yield_to_queue(), and Recovery with the queue's sleep");
// A new flag, or a member of our own, is no reason to look.
MOE_ASSERT_SIZE(server_context_impl, 1976 + sizeof(common_params) + sizeof(ServerHooks),
                "Asides::run() must set aside all that update_slots() keeps across a decode");

class Asides {
public:
    Asides(server_context_impl& server, Conversations& conversations)
        : server_(server), queue_(server.queue_tasks), conversations_(conversations) {}

    // For the batch that is about to run.
    std::optional<ExpectedBatch::Guests> guests() {
        if (!conversations_.step().hosts) return {};
        hosts_.clear();
        for (const Seat* seat : conversations_.step().seats) {
            server_slot& slot = server_.slots.at(seat->number());
            if (slot.task) hosts_.emplace(slot.task->id, &slot);
        }
        const auto wanted = [this](double share) { return conversations_.wants_aside(share, has_news()); };
        return ExpectedBatch::Guests{conversations_.step().has_guests, wanted, [this] { return run(); }};
    }

private:
    // The rest waits for the batch's end.
    bool is_welcome(const server_task& task) const {
        switch (task.type) {
            case SERVER_TASK_TYPE_CANCEL:
                return !hosts_.count(task.id_target);
            case SERVER_TASK_TYPE_NEXT_RESPONSE:
            case SERVER_TASK_TYPE_METRICS:
            case SERVER_TASK_TYPE_SLOT_GET:
            case SERVER_TASK_TYPE_CONTROL:
                return true;
            default:
                return is_plain(server_, task, server_.get_task_lora(task));
        }
    }

    // While a batch runs, another thread sets aside each task that would change anything.
    bool has_news() const {
        const std::lock_guard lock(queue_.mutex_tasks);
        const auto is_news = [&](auto& task) {
            return task.type != SERVER_TASK_TYPE_NEXT_RESPONSE && is_welcome(task);
        };
        return std::any_of(queue_.queue_tasks_unhandled.begin(), queue_.queue_tasks_unhandled.end(), is_news);
    }

    // The two halves of yield_to_queue(), which cannot be nested, in the other order.
    [[nodiscard]] std::shared_ptr<void> stop_yielding() {
        std::unique_lock lock(queue_.mutex_tasks);
        queue_.worker.yielding = false;
        queue_.condition_tasks.notify_all();
        queue_.condition_tasks.wait(lock, [&] { return !queue_.worker.busy; });
        for (auto& declined = queue_.queue_tasks_unhandled; !declined.empty(); declined.pop_back())
            queue_.queue_tasks.push_front(std::move(declined.back()));
        return {&queue_, [](server_queue* queue) {
                    const std::lock_guard again(queue->mutex_tasks);
                    queue->worker.busy = queue->worker.yielding = true;
                    queue->worker.cv.notify_one();
                }};
    }

    // False if the server is ending.
    bool take_tasks() {
        for (;;) {
            std::unique_lock lock(queue_.mutex_tasks);
            std::deque<server_task>& tasks = queue_.queue_tasks;
            const auto found = std::find_if(tasks.begin(), tasks.end(), [&](auto& task) { return is_welcome(task); });
            if (found == tasks.end() || !queue_.running) return queue_.running;
            server_task task = std::move(*found);
            tasks.erase(found);
            lock.unlock();
            server_.process_single_task(std::move(task), false);
        }
    }

    // A guest's batch that fails ends every request.
    bool hosts_stand() const {
        return std::all_of(hosts_.begin(), hosts_.end(),
                           [](auto& host) { return host.second->task && host.second->task->id == host.first; });
    }

    bool run() {
        const auto not_yielding = stop_yielding();
        server_batch batch;
        batch.init(server_.ctx_tgt, int(llama_n_batch(server_.ctx_tgt)), server_.batch.n_embd);
        const auto come_back = [&, began = server_.t_decode_start](Asides*) {
            std::swap(server_.batch, batch);
            server_.t_decode_start = began;
        };
        std::swap(server_.batch, batch);
        const std::unique_ptr<Asides, decltype(come_back)> aside(this, come_back);
        conversations_.step_aside([this] {
            const bool goes_on = take_tasks();
            server_.update_slots();  // which also has the loop run again after the host's batch
            return goes_on && hosts_stand();
        });
        if (server_.ctx_dft) llama_synchronize(server_.ctx_dft);
        if (hosts_stand()) return true;
        for (const auto& [task, slot] : hosts_) slot->prompt_clear();
        return false;
    }

    server_context_impl& server_;
    server_queue& queue_;
    Conversations& conversations_;
    std::map<int, server_slot*> hosts_;  // by task
};

}  // namespace moe
