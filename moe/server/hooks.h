// What the patched server-context.cpp calls, in the order in which it does.
#pragma once

#include "server-slot-sched.h"
#include "server/agent_reply.h"

struct server_context_impl;
struct server_slot;

namespace moe {

class ServerHooks {
public:
    explicit ServerHooks(server_context_impl& server);
    ~ServerHooks();

    // Settles what the user has left open. False, after a log line, if the model cannot be served.
    bool loading(common_params& params);
    bool loaded();
    void unloading();

    // The slot's state is about to make way: for that task, or with null for another slot.
    void replacing(server_slot& slot, const server_task* task);
    // Lets requests wait or go on, starts new ones from what is stored, and saves what is due.
    void before_batch();
    // A request goes on from that many of its slot's tokens.
    void reused(server_slot& slot, int tokens);

    // True to have the batch filled further, past a place where upstream ended it.
    bool extend_batch();
    bool extending() const;
    // True if the checkpoint lies within the batch, and gets its data as that runs.
    bool take_checkpoint(server_slot& slot, const std::shared_ptr<common_prompt_checkpoint>& checkpoint);
    // Runs the batch from that token on.
    int decode(int first, const std::function<int()>& process);
    // The slot's tokens that the running batch has yet to take through.
    int tokens_in_flight(const server_slot& slot) const;

    // In Prometheus' text format. Any thread may ask.
    std::string metrics() const;

private:
    struct Parts;

    server_context_impl& server_;
    uint64_t store_bytes_ = 0;
    mutable std::mutex mutex_;  // for replacing the parts
    std::unique_ptr<Parts> parts_;
};

}  // namespace moe
