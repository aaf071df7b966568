// server/hooks.h. Included at the end of server-context.cpp, which alone knows the server and its slots.
#pragma once

#include "base/stats.h"
#include "server/planning.h"
#include "server/slots/keeper.h"
#include "server/slots/long_batches.h"
#include "server/slots/turns.h"

namespace moe {

struct ServerHooks::Parts {
    Parts(server_context_impl& owner, uint64_t store_bytes)
        : server(owner),
          batches(owner.slots, owner.batch, *owner.ctx_tgt, owner.ctx_dft,
                  [this](server_slot& slot) { server.send_partial_response(slot, {}, true); }),
          turns({owner.slots, shared_context(), !owner.params_base.ctx_shift, [this](int tokens) { make_room(tokens); },
                 [this](server_slot& slot, const std::string& cause) {
                     server.send_error(slot, cause);
                     slot.release();
                 }}) {
        if (!store_bytes || !llama_get_memory(server.ctx_tgt)) return;
        const Contexts contexts{server.ctx_tgt, server.ctx_dft, server.spec.get(), server.params_base.swa_full,
                                server.n_swa_reuse};
        keeper.emplace(server.slots, store_bytes, contexts,
                       PromptKey(server.params_base, *server.ctx_tgt, server.ctx_dft), [this] {
                           server_task nothing(SERVER_TASK_TYPE_NEXT_RESPONSE);
                           nothing.id = server.queue_tasks.get_new_id();
                           server.queue_tasks.post(std::move(nothing));
                       });
    }

    int shared_context() const {
        const bool grows = llama_get_memory(server.ctx_tgt) && !llama_model_is_recurrent(server.model_tgt);
        return server.params_base.kv_unified && grows ? server.n_ctx : 0;
    }

    void make_room(int tokens) {
        const auto fits = [&] {
            int64_t used = tokens;
            for (const server_slot& slot : server.slots) used += slot.prompt.n_tokens();
            return used <= shared_context();
        };
        while (shared_context() && !fits() && server.try_clear_idle_slots()) {
        }
    }

    int reusable(const server_slot& slot, const server_tokens& wanted) const {
        const int shared = int(slot.prompt.tokens.get_common_prefix(wanted));
        if (shared == 0) return 0;
        const llama_pos first = llama_memory_seq_pos_min(llama_get_memory(server.ctx_tgt), slot.id);
        return slot.prompt.get_reuse(shared, shared < int(wanted.size()), server.n_swa_reuse, first).n_past;
    }

    // From whichever has the most of its prompt: the slot itself, another one or the store.
    void start(server_slot& slot) {
        const server_tokens& wanted = slot.task->tokens;
        for (server_slot& other : server.slots) {
            const bool settled = !other.is_processing() || (other.state == SLOT_STATE_GENERATING &&
                                                            other.spec_draft.empty() && Turns::takes_over(other));
            if (!settled || !turns.may_borrow(slot, other) ||
                reusable(other, wanted) < reusable(slot, wanted) + Turns::kFewestShared)
                continue;
            if (keeper) keeper->save(slot), keeper->save(other);
            other.copy_prompt_to(slot);
        }
        const std::shared_ptr<Lineage> before = slot.prompt.lineage;
        if (keeper) {
            keeper->store.recall(slot.id, slot.prompt, wanted, reusable(slot, wanted),
                                 [this](int tokens) { make_room(tokens); });
        }
        const bool restored = slot.prompt.lineage != before && !slot.prompt.checkpoints.empty();
        starts[slot.id] = {int(slot.prompt.tokens.get_common_prefix(wanted)),
                           restored ? slot.prompt.checkpoints.back() : nullptr};
    }

    struct Start {
        int shared;
        std::shared_ptr<const common_prompt_checkpoint> restored;
    };

    server_context_impl& server;
    LongBatches batches;
    Turns turns;
    std::optional<Keeper> keeper;
    std::map<int, Start> starts;  // by slot, until its request is under way
};

void limit_outputs(common_params& params) {
    const auto limits = server_output_limits(params);
    params.n_outputs_max = limits.total;
    params.n_outputs_max_per_seq = limits.per_seq;
}

ServerHooks::ServerHooks(server_context_impl& server) : server_(server) {}

ServerHooks::~ServerHooks() = default;

bool ServerHooks::loading(common_params& params) try {
    plan_server(params);
    store_bytes_ = parse_settings(process_variables()).prompt_store_bytes;
    return true;
} catch (const std::exception& error) {
    SRV_ERR("%s\n", error.what());
    return false;
}

bool ServerHooks::loaded() {
    if (const std::string error = start_workers(*server_.ctx_tgt); !error.empty()) {
        SRV_ERR("%s\n", error.c_str());
        return false;
    }
    const std::lock_guard lock(mutex_);
    parts_ = std::make_unique<Parts>(server_, store_bytes_);
    return true;
}

void ServerHooks::unloading() {
    if (const std::string loss = lost_worker(); !loss.empty())
        SRV_WRN("unloading until the next request: %s\n", loss.c_str());
    const std::lock_guard lock(mutex_);
    parts_.reset();
}

void ServerHooks::replacing(server_slot& slot, const server_task* task) {
    if (parts_->keeper)
        parts_->keeper->replacing(slot, task, task && are_lora_equal(slot.prompt.lora, server_.get_task_lora(*task)));
}

void ServerHooks::before_batch() {
    if (!parts_) return;
    parts_->turns.take();
    for (server_slot& slot : server_.slots) {
        if (slot.state != SLOT_STATE_STARTED) parts_->starts.erase(slot.id);
        if (slot.state == SLOT_STATE_STARTED && Turns::takes_over(slot)) parts_->start(slot);
    }
    if (parts_->keeper) parts_->keeper->before_batch();
    parts_->batches.begin();
}

void ServerHooks::reused(server_slot& slot, int tokens) {
    const auto start = parts_->starts.extract(slot.id);
    // More than it shared means that upstream has shifted cells into place, which is not what computing them gives.
    if (!parts_->keeper || !start || tokens > start.mapped().shared) return slot.prompt.lineage.reset();
    // A window's checkpoint covers a token more than is reused, so upstream has just dropped it.
    if (start.mapped().restored && slot.prompt.checkpoints.empty() && tokens == start.mapped().shared)
        slot.prompt.checkpoints.push_back(start.mapped().restored);
    parts_->keeper->store.follow(slot.prompt, tokens);
}

bool ServerHooks::extend_batch() {
    return parts_->batches.extend();
}

bool ServerHooks::extending() const {
    return parts_->batches.extending();
}

bool ServerHooks::take_checkpoint(server_slot& slot, const std::shared_ptr<common_prompt_checkpoint>& checkpoint) {
    if (parts_->keeper && slot.task->params.message_spans.is_user_start(int32_t(checkpoint->n_tokens)))
        parts_->keeper->store.add_lasting(slot.prompt, checkpoint);
    return parts_->batches.take(checkpoint);
}

int ServerHooks::decode(int first, const std::function<int()>& process) {
    const int status = parts_->batches.decode(first, process);
    return status == 0 && !confirm_outputs(*server_.ctx_tgt) ? -3 : status;
}

int ServerHooks::tokens_in_flight(const server_slot& slot) const {
    return parts_->batches.in_flight(slot);
}

std::string ServerHooks::metrics() const {
    const std::lock_guard lock(mutex_);
    if (!parts_) return "";
    std::string text = pymoe_metrics();
    text += metric("prompt_tokens_done", "Tokens computed of the prompts under way", parts_->batches.tokens_done);
    text += metric("prompt_tokens_left", "Tokens yet to compute of the prompts under way", parts_->batches.tokens_left);
    if (!parts_->keeper) return text;
    PromptStore& store = parts_->keeper->store;
    return text + metric("prompt_store_written_bytes_total", "Bytes saved", store.writer().written_bytes()) +
           metric("prompt_store_read_bytes_total", "Bytes restored", store.counters.read_bytes) +
           metric("prompt_store_restored_tokens_total", "Tokens restored", store.counters.restored_tokens) +
           metric("prompt_store_restore_ms_total", "Time spent restoring", store.counters.restore_ns / 1e6) +
           metric("prompt_store_pending", "Not 0 while a conversation has yet to be saved", parts_->keeper->pending());
}

}  // namespace moe
