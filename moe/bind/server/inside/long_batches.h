// Upstream ends a prompt's batch wherever it takes a checkpoint, and each batch reads the experts again. Here such
// batches are joined, with the same micro-batches and checkpoints. Progress is then reported from within a batch.
#pragma once

#include <set>

#include "bind/server/state/slot_state.h"
#include "engine/plan/plan.h"

namespace moe {

class LongBatches {
public:
    LongBatches(std::vector<server_slot>& slots, server_batch& batch, const Contexts& contexts,
                std::function<void(server_slot&)> send_progress)
        : slots_(slots),
          batch_(batch),
          contexts_(contexts),
          context_(*contexts.target),
          send_progress_(std::move(send_progress)) {}

    void begin(bool joins) {
        joins_ = joins;
        breaks_.clear();
        extending_ = false;
        count_tokens();
    }

    bool extend() {
        const int start = breaks_.empty() ? 0 : breaks_.back().after, size = batch_.size();
        const bool was_extending = std::exchange(extending_, false);
        const std::vector<server_slot*> prompting = slots_in(SLOT_STATE_PROCESSING_PROMPT);
        if (size == start || prompting.empty() || !joins_) return false;
        if (size == int(llama_n_batch(&context_))) {
            // The next batch must start where one of upstream's micro-batches does.
            const int extra = was_extending ? (size - start) % int(llama_n_ubatch(&context_)) : 0;
            batch_.truncate(size - extra);
            prompting[0]->prompt.tokens.keep_first(prompting[0]->prompt.n_tokens() - extra);
            return false;
        }
        const char* reason = obstacle(prompting);
        if (reason && noted_.insert(reason).second) SRV_WRN("a prompt takes a further pass: %s\n", reason);
        if ((extending_ = !reason)) breaks_.push_back({size, {}});
        return extending_;
    }
    bool extending() const { return extending_; }

    bool take(const server_slot& slot, const std::shared_ptr<common_prompt_checkpoint>& checkpoint) {
        if (!extending_) return false;
        checkpoint->pos_min = checkpoint->pos_max = INT32_MAX;  // of no use until it is whole
        breaks_.back().checkpoints[slot.id] = {checkpoint};
        return true;
    }

    int decode(int first, const std::function<int()>& process, std::optional<ExpectedBatch::Guests> guests) {
        const auto begin = batch_.tokens.begin() + first, end = begin + batch_.view.size();
        const bool has_prompt = std::any_of(begin, end, [](const auto& token) { return token.is_prompt; });
        ExpectedBatch expected{{}, [&](double share) { report(first, share); }, std::move(guests)};
        for (Break* each : breaks_in_view(first)) {
            auto& wanted = expected.breaks.emplace_back(ExpectedBatch::Break{each->after - first, {}}).checkpoints;
            for (auto& [slot, pending] : each->checkpoints) {
                wanted[slot] = [&pending = pending](size_t bytes, llama_pos from, llama_pos to) {
                    pending.covered = {from, to};
                    pending.checkpoint->data_tgt.resize(bytes);
                    return pending.checkpoint->data_tgt.data();
                };
            }
        }
        if (has_prompt) note_in_flight(first, reported_share_ = 0);
        pymoe_expect_decode(&context_, !has_prompt);
        const int status =
            has_prompt && (joins_ || expected.guests) ? process_expected(context_, expected, process) : process();
        pymoe_expect_decode(&context_, false);
        in_flight_.clear();
        if (has_prompt && first + batch_.view.size() == batch_.size()) count_tokens();
        for (Break* each : breaks_in_view(first)) {
            if (status == 0 && !contexts_.speculation) complete(*each);
        }
        return status;
    }

    // In upstream's batches, so that it comes to the same state, and each checkpoint has its own. Upstream copies
    // the hidden states of what it is fed several times, so a long batch goes a few micro-batches at a time.
    bool feed_draft(int first) {
        const std::vector<Break*> breaks = breaks_in_view(first);
        const int count = batch_.view.size(), micro_batch = int(llama_n_ubatch(&context_));
        const int most = contexts_.draft && can_move_hidden_states(context_)
                             ? micro_batch * std::clamp(int(kUsualMicroBatch) / micro_batch, 1, 4)
                             : count;
        if (breaks.empty() && count <= most) return common_speculative_process(contexts_.speculation, batch_.view);
        const auto begin = batch_.tokens.begin() + first;
        const auto prompt = std::find_if(begin, begin + count, [](const auto& token) { return token.is_prompt; });
        const auto of_drafted_tokens = save_hidden_states(context_, int(prompt - begin));
        int from = first;
        const auto feed = [&](int end) {
            if (from > first) move_hidden_states(context_, from - first, end - from);
            batch_.render(from, end - from);
            from = end;
            const bool succeeded = common_speculative_process(contexts_.speculation, batch_.view);
            if (contexts_.draft) llama_synchronize(contexts_.draft);
            return succeeded;
        };
        const auto feed_until = [&](int end) {
            while (from < end) {
                // Upstream takes one row of each drafting request from the piece in which it lies.
                const int drafted = std::max(0, int(prompt - batch_.tokens.begin()) - from);
                if (!feed(std::min(end, from + most + drafted / micro_batch * micro_batch))) return false;
            }
            return true;
        };
        for (Break* each : breaks) {
            if (!feed_until(each->after)) return false;
            complete(*each);
        }
        const bool succeeded = feed_until(first + count);
        batch_.render(first, count);
        return succeeded;
    }

    int in_flight(const server_slot& slot) const {
        const auto found = in_flight_.find(slot.id);
        return found == in_flight_.end() ? 0 : found->second;
    }

    // Of the prompts that are being processed, without what they reuse.
    std::atomic<int> tokens_done{0}, tokens_left{0};

private:
    struct Pending {
        std::shared_ptr<common_prompt_checkpoint> checkpoint;
        std::pair<llama_pos, llama_pos> covered{INT32_MAX, INT32_MAX};
    };
    struct Break {
        int after;
        std::map<int, Pending> checkpoints;  // by slot
    };

    std::vector<server_slot*> slots_in(slot_state state) const {
        std::vector<server_slot*> found;
        for (server_slot& slot : slots_) {
            if (slot.state == state) found.push_back(&slot);
        }
        return found;
    }

    // To joining upstream's next batch to this one, or null.
    const char* obstacle(const std::vector<server_slot*>& prompting) const {
        const int batch = int(llama_n_batch(&context_));
        if (batch % llama_n_ubatch(&context_)) return "--batch-size is no multiple of --ubatch-size";
        if (contexts_.speculation && !can_move_hidden_states(context_)) return "the draft shares the model's memory";
        if (!slots_in(SLOT_STATE_STARTED).empty()) return "another request cannot share its batch";
        // The prompts of one request always meet alike, so theirs must be upstream's batches to the token.
        const auto is_one_of_several = [](const server_slot& slot) { return slot.is_processing() && slot.task->index; };
        const bool generates = !slots_in(SLOT_STATE_GENERATING).empty() || !slots_in(SLOT_STATE_DONE_PROMPT).empty();
        if (generates && std::any_of(slots_.begin(), slots_.end(), is_one_of_several))
            return "one of a request's several prompts is being answered";
        int whole = batch_.size();
        for (const server_slot* slot : prompting) {
            const server_task& task = *slot->task;
            if (task.type != SERVER_TASK_TYPE_COMPLETION || slot->alora_invocation_start >= 0 || task.n_tokens_shared ||
                task.tokens[slot->prompt.n_tokens()] == LLAMA_TOKEN_NULL)
                return "an image, an adapter or a shared beginning parts its batch";
            whole += task.n_tokens() - slot->prompt.n_tokens();
        }
        // A batch that ran full could not end where upstream's does.
        if ((prompting.size() > 1 || contexts_.speculation) && whole > batch)
            return "beside a draft or another prompt, its rest must fit in --batch-size";
        // Where a batch finds no cells, upstream purges a slot or halves the batch. A joined one would meet that at
        // another token, and so come to other cells and other bits.
        const auto lacks_cells = [&](const server_slot* slot) {
            return SequenceState(context_, slot->id, contexts_.whole_window).room() < whole;
        };
        if (breaks_.empty() && std::any_of(prompting.begin(), prompting.end(), lacks_cells))
            return "the context has too few free cells for its rest";
        return nullptr;
    }

    std::vector<Break*> breaks_in_view(int first) {
        std::vector<Break*> found;
        for (Break& each : breaks_) {
            if (each.after > first && each.after <= first + batch_.view.size()) found.push_back(&each);
        }
        return found;
    }

    void complete(Break& done) {
        for (auto& [slot, pending] : done.checkpoints) {
            common_prompt_checkpoint& checkpoint = *pending.checkpoint;
            checkpoint.update_dft(contexts_.draft, slot, LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY);
            checkpoint.data_spec.clear();
            common_speculative_get_state(contexts_.speculation, slot, checkpoint.data_spec);
            std::tie(checkpoint.pos_min, checkpoint.pos_max) = pending.covered;
        }
    }

    void note_in_flight(int first, double share) {
        std::map<int, double> tokens;
        for (int i = first; i < batch_.size(); ++i)
            tokens[batch_.tokens[i].id_slot] +=
                batch_.tokens[i].is_prompt * (i < first + batch_.view.size() ? 1 - share : 1);
        for (const auto& [slot, count] : tokens) in_flight_[slot] = int(std::lround(count));
        count_tokens();
    }

    void count_tokens() {
        int done = 0, left = 0;
        for (const server_slot& slot : slots_) {
            if (slot.state != SLOT_STATE_PROCESSING_PROMPT && slot.state != SLOT_STATE_DONE_PROMPT) continue;
            const int through = slot.prompt.n_tokens() - in_flight(slot);
            done += std::max(0, through - int(slot.stats.n_prompt_cached));
            left += std::max(0, slot.task->n_tokens() - through);
        }
        tokens_done = done;
        tokens_left = left;
    }

    void report(int first, double share) {
        if (share < reported_share_ + 0.05 && ggml_time_ms() < reported_ms_ + 1000) return;
        reported_ms_ = ggml_time_ms();
        note_in_flight(first, reported_share_ = share);
        for (server_slot& slot : slots_) {
            if (in_flight(slot) && slot.task->params.stream && slot.task->params.return_progress) send_progress_(slot);
        }
    }

    std::vector<server_slot>& slots_;
    server_batch& batch_;
    const Contexts& contexts_;
    llama_context& context_;
    const std::function<void(server_slot&)> send_progress_;

    std::vector<Break> breaks_;
    bool joins_ = false, extending_ = false;
    std::set<std::string> noted_;
    std::map<int, int> in_flight_;  // by slot
    double reported_share_ = 0;
    int64_t reported_ms_ = 0;
};

}  // namespace moe
