// conversations/seat.h's Seat, over one of upstream's slots.
#pragma once

#include "bind/server/state/parked_slot.h"
#include "bind/server/state/prompt_key.h"
#include "bind/server/state/slot_state.h"
#include "bind/upstream_size.h"
#include "conversations/store/lineage.h"

namespace moe {

inline bool generates_text(const server_task& task) {
    return task.type == SERVER_TASK_TYPE_COMPLETION || task.type == SERVER_TASK_TYPE_INFILL;
}

// The prompts and choices of one request always meet in the same batches, and the rest would change the context itself.
inline bool is_plain(const server_context_impl& server, const server_task& task,
                     const std::vector<common_adapter_lora_info>& adapters) {
    const common_params& params = server.params_base;
    return generates_text(task) && !task.index && !task.is_parent() && !task.is_child() &&
           !task.params.sampling.backend_sampling && are_lora_equal(adapters, params.lora_adapters) &&
           !lora_all_alora(adapters) && params.cont_batching && !params.ctx_shift && task.params.n_cache_reuse == 0;
}

MOE_ASSERT_SIZE(server_slot, 6144, "pause() and set_answer_aside() must keep all that a reply needs to go on");
MOE_ASSERT_SIZE(server_prompt, 200, "finish_restore() must fill in all that a computed prompt has");

class SlotSeat final : public Seat {
public:
    SlotSeat(server_context_impl& server, server_slot& slot, const Contexts& contexts,
             const std::optional<PromptKey>& key)
        : server_(server), slot_(slot), contexts_(contexts), key_(key) {}

    // Upstream has settled what the request reuses.
    void begin_prompt(int reused) {
        // A window's checkpoint covers a token more than is reused, so upstream has just dropped it.
        if (restored_ && prompt().checkpoints.empty() && restored_for_ == std::pair(task().id, reused))
            prompt().checkpoints.push_back(restored_);
        restored_.reset();
        trial_.reset();
    }

    // Once the batch holds the last token of what start_over() made its prompt.
    void go_on_if_recomputed() {
        if (!answer_ || slot_.state != SLOT_STATE_DONE_PROMPT || answer_->task != task().id) return;
        changed_task().tokens = std::move(answer_->asked);
        slot_.smpl = std::move(answer_->sampler);
        slot_.stats = answer_->stats;
        slot_.state = SLOT_STATE_GENERATING;
        answer_.reset();
    }

    int number() const override { return slot_.id; }

    std::optional<SeatRequest> request() const override {
        using Phase = SeatRequest::Phase;
        if (!slot_.is_processing()) return {};
        const bool generates = generates_text(task());
        SeatRequest request{task().id, task().n_tokens()};
        request.phase = state() == SLOT_STATE_WAIT_OTHER          ? Phase::Following
                        : state() == SLOT_STATE_STARTED           ? Phase::Starting
                        : state() == SLOT_STATE_PROCESSING_PROMPT ? Phase::Prompt
                                                                  : Phase::Generating;
        request.child = task().is_child();
        if (generates && (request.child || task().is_parent()))
            request.family = request.child ? task().id_parent : task().id;
        request.too_long = request.tokens >= slot_.n_ctx;
        request.cached = generates && task().params.cache_prompt && !request.child && !request.too_long &&
                         !lora_all_alora(slot_.lora);
        request.may_borrow =
            !server_.params_base.ctx_shift && task().params.n_cache_reuse == 0;  // a shift would move both
        request.may_park = generates;
        request.drafted = slot_.can_speculate() ? kMostDrafted : 0;
        request.guessed = int(slot_.stats.n_draft_tokens);
        if (const auto& images = task().tokens.map_idx_to_media; !images.empty())
            request.last_image = int(images.rbegin()->first);
        request.plain = is_plain(server_, task(), slot_.lora);
        if ((request.running = running_ == task().id)) request.phase = Phase::Prompt, request.may_park = false;
        return request;
    }
    Marks asked() const override { return marks_of(task().tokens); }
    int asks_like(const Seat& other) const override {
        const server_slot& theirs = slot_of(other);
        return are_lora_equal(slot_.lora, theirs.lora) ? int(task().tokens.get_common_prefix(theirs.task->tokens)) : 0;
    }

    bool batches_with(const Seat& other) const override {
        const auto runs_apart = [](const server_slot& slot) {
            return slot.task->type == SERVER_TASK_TYPE_TTS || slot.task->type == SERVER_TASK_TYPE_REALTIME ||
                   slot.audio_wait;
        };
        server_slot& theirs = slot_of(other);
        return runs_apart(slot_) || runs_apart(theirs) || slot_.can_batch_with(theirs);
    }
    void mark_parting(int tokens) override { add_branch_point(changed_task().params.message_spans, tokens); }

    // Upstream passes over a slot that waits for another.
    void pause(bool paused) override {
        const slot_state own = state();
        paused &= own != SLOT_STATE_WAIT_OTHER;  // its parent may start it at any time
        paused_ = paused ? std::optional(std::pair(task().id, own)) : std::nullopt;
        slot_.state = paused ? SLOT_STATE_WAIT_OTHER : own;
    }
    void set_running(bool running) override { running_ = running && slot_.task ? task().id : -1; }
    void fail(const std::string& cause) override {
        server_.send_error(slot_, cause);
        slot_.release();
    }

    int tokens() const override { return prompt().n_tokens(); }
    int cells() const override { return tokens() + filled_; }
    Marks marks() const override { return marks_of(prompt().tokens); }
    bool answers_steadily() const override { return state() == SLOT_STATE_GENERATING && slot_.spec_draft.empty(); }
    int shared() const override { return int(prompt().tokens.get_common_prefix(task().tokens)); }

    int shared_with(const Seat& asker) const override {
        const server_slot& theirs = slot_of(asker);
        return are_lora_equal(theirs.lora, prompt().lora) ? int(prompt().tokens.get_common_prefix(theirs.task->tokens))
                                                          : 0;
    }

    int reusable_by(const Seat& asker) const override {
        const bool settled = &asker == this || !slot_.is_processing() ||
                             (state() == SLOT_STATE_GENERATING && slot_.spec_draft.empty() && request()->cached);
        const int common = settled ? shared_with(asker) : 0;
        if (common == 0) return 0;
        const llama_pos first = llama_memory_seq_pos_min(llama_get_memory(contexts_.target), slot_.id);
        return prompt()
            .get_reuse(common, common < slot_of(asker).task->n_tokens(), server_.n_swa_reuse_from(first), first)
            .n_past;
    }

    std::shared_ptr<Lineage> lineage() const override {
        return std::static_pointer_cast<Lineage>(prompt().tokens.moe_origin);
    }
    void set_lineage(std::shared_ptr<Lineage> lineage) override { prompt().tokens.moe_origin = std::move(lineage); }

    void clear() override {
        slot_.prompt_clear();
        filled_ = 0;
        restored_.reset();
    }
    void copy_to(Seat& other) const override {
        other.clear();
        slot_.copy_prompt_to(slot_of(other));
    }
    std::unique_ptr<Parked> park() override {
        parked_tokens_ = prompt().tokens.get_text_tokens();
        return park_slot(system_environment(), contexts_, slot_.id, prompt());
    }

    void start_over() override {
        if (state() == SLOT_STATE_GENERATING)
            set_answer_aside(tokens() ? prompt().tokens.get_text_tokens() : parked_tokens_);
        clear();
    }

    std::string key() const override { return key_->name(prompt().lora, prompt().tokens.owner); }
    // What was stored without a key stays with a server that has only one.
    std::string inherited_key() const override {
        const bool inherits = !prompt().tokens.owner.empty() && !server_has_several_owners(server_.params_base);
        return inherits ? key_->name(prompt().lora, "") : "";
    }
    std::string write_cells(int first, int end) const override { return memory().cells(prompt().tokens, first, end); }

    StateBytes write_head() const override {
        const SlotState state = memory();
        const bool ends_in_image = prompt().tokens[tokens() - 1] == LLAMA_TOKEN_NULL;
        require(
            state.last_position() >= 0 && (ends_in_image || state.last_position() + 1 == prompt().tokens.pos_next()),
            "its last batch has failed");
        return {state.head(), state.first_in_head(), state.last_position()};
    }

    std::vector<Checkpoint> checkpoints() const override {
        std::vector<Checkpoint> all;
        for (const auto& each : prompt().checkpoints) all.push_back({int(each->n_tokens), each});
        return all;
    }

    std::optional<StateBytes> write(const Checkpoint& checkpoint) const override {
        const auto& taken = *static_cast<const common_prompt_checkpoint*>(checkpoint.data.get());
        if (const std::string loss = lost_worker(*server_.model_tgt); !loss.empty()) throw Error(loss);
        if (taken.pos_max == INT32_MAX) return {};
        return StateBytes{payload_of(taken), taken.pos_min, taken.pos_max};
    }

    int reusable_with(int common, const PromptFile& file) const override {
        if (!trial_ || trial_->first != task().id)
            trial_.emplace(task().id, server_prompt{task().tokens.clone(), {}, {}});
        server_prompt& trial = trial_->second;
        const bool is_checkpoint = file.kind == PromptFile::Kind::Checkpoint;
        trial.checkpoints.assign(is_checkpoint, is_checkpoint ? checkpoint_of(file, {}) : nullptr);
        return trial
            .get_reuse(common, common < task().n_tokens(), contexts_.window,
                       is_checkpoint ? INT32_MAX : file.first_position)
            .n_past;
    }

    void read_cells(std::string_view payload, int end) override {
        memory().read_cells(payload, task().tokens.pos_next(end));
        filled_ = end;
    }
    void read_checkpoint(const PromptFile& file, std::string_view payload, bool go_back_to_it) override {
        restored_ = checkpoint_of(file, payload);
        if (go_back_to_it) memory().load(*restored_);
    }
    void read_head(std::string_view payload) override { memory().read_head(payload); }

    void finish_restore(int restored) override {
        prompt().tokens = task().tokens.clone();
        prompt().tokens.keep_first(restored);
        if (restored_) prompt().checkpoints.push_back(restored_);
        restored_for_ = {task().id, restored};
        filled_ = 0;
    }

private:
    static constexpr int kMostDrafted = 64;

    // What upstream starts afresh at the end of a prompt.
    struct Answer {
        int task;
        server_tokens asked;
        common_sampler_ptr sampler;
        server_slot_stats stats;
    };

    // Makes all that the seat held, and the token that was to come next, its request's prompt.
    void set_answer_aside(const llama_tokens& held_text) {
        // A slot keeps no image's data, so those come from the request. With images, no context is shifted.
        const bool has_images = !task().tokens.map_idx_to_media.empty();
        server_tokens all = task().tokens.clone();
        all.keep_first(has_images ? all.size() : 0);
        for (size_t i = all.get_text_tokens().size(); i < held_text.size(); ++i) all.push_back(held_text[i]);
        all.push_back(slot_.sampled);
        common_sampler_ptr stand_in(common_sampler_clone(slot_.smpl.get()));
        answer_ = {task().id, std::exchange(changed_task().tokens, std::move(all)),
                   std::exchange(slot_.smpl, std::move(stand_in)), slot_.stats};
        slot_.spec_draft.clear();
        slot_.spec_is_replay = false;
        (is_paused() ? paused_->second : slot_.state) = SLOT_STATE_PROCESSING_PROMPT;
    }

    static server_slot& slot_of(const Seat& seat) { return static_cast<const SlotSeat&>(seat).slot_; }
    const server_task& task() const { return *slot_.task; }
    server_task& changed_task() { return const_cast<server_task&>(task()); }
    server_prompt& prompt() const { return slot_.prompt; }
    SlotState memory() const { return {contexts_, slot_.id}; }
    bool is_paused() const { return paused_ && paused_->first == task().id; }
    slot_state state() const { return is_paused() ? paused_->second : slot_.state; }

    server_context_impl& server_;
    server_slot& slot_;
    const Contexts& contexts_;
    const std::optional<PromptKey>& key_;

    // Each of the pairs begins with the task that it is for.
    std::optional<std::pair<int, slot_state>> paused_;
    mutable std::optional<std::pair<int, server_prompt>> trial_;
    int running_ = -1;  // the task
    int filled_ = 0;    // by a restore that is under way
    std::shared_ptr<const common_prompt_checkpoint> restored_;
    std::pair<int, int> restored_for_;
    llama_tokens parked_tokens_;
    std::optional<Answer> answer_;  // while its state is computed again
};

}  // namespace moe
