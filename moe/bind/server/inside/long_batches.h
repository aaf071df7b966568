// Upstream ends a prompt's batch wherever it takes a checkpoint, and each batch reads the experts again. Here such
// batches are joined, with the same micro-batches and checkpoints. Progress is then reported from within a batch.
#pragma once

#include "bind/server/slot_state.h"

namespace moe {

class LongBatches {
public:
    LongBatches(std::vector<server_slot>& slots, server_batch& batch, const Contexts& contexts,
                std::function<void(server_slot&)> send_progress)
        : slots_(slots),
          batch_(batch),
          context_(*contexts.target),
          whole_window_(contexts.whole_window),
          // A draft has to see each batch's end, and snapshots for one move the micro-batches' ends.
          may_join_(passes_once(context_) && !contexts.draft && llama_n_rs_seq(&context_) == 0 &&
                    llama_n_batch(&context_) % llama_n_ubatch(&context_) == 0),
          send_progress_(std::move(send_progress)) {}

    void begin() {
        breaks_.clear();
        extending_ = false;
        count_tokens();
    }

    bool extend() {
        server_slot* const slot = batch_.slot_batched;
        const int start = breaks_.empty() ? 0 : breaks_.back().after, size = batch_.size();
        const bool was_extending = std::exchange(extending_, false);
        const auto busy = [](const server_slot& each) { return each.is_processing(); };
        if (!may_join_ || size == start || slot->state != SLOT_STATE_PROCESSING_PROMPT) return false;
        if (size == int(llama_n_batch(&context_))) {
            // The next batch must start where one of upstream's micro-batches does.
            const int extra = was_extending ? (size - start) % int(llama_n_ubatch(&context_)) : 0;
            batch_.truncate(size - extra);
            slot->prompt.tokens.keep_first(slot->prompt.n_tokens() - extra);
            return false;
        }
        extending_ = std::count_if(slots_.begin(), slots_.end(), busy) == 1 &&
                     slot->task->type == SERVER_TASK_TYPE_COMPLETION && slot->alora_invocation_start < 0 &&
                     slot->task->tokens[slot->prompt.n_tokens()] != LLAMA_TOKEN_NULL &&
                     (!breaks_.empty() || rest_fits(*slot));
        if (extending_) breaks_.push_back({size, nullptr});
        return extending_;
    }
    bool extending() const { return extending_; }

    bool take(const std::shared_ptr<common_prompt_checkpoint>& checkpoint) {
        if (!extending_) return false;
        checkpoint->pos_min = checkpoint->pos_max = INT32_MAX;  // of no use until it is whole
        breaks_.back().checkpoint = checkpoint;
        return true;
    }

    int decode(int first, const std::function<int()>& process) {
        const auto begin = batch_.tokens.begin() + first, end = begin + batch_.view.size();
        const bool has_prompt = std::any_of(begin, end, [](const auto& token) { return token.is_prompt; });
        ExpectedBatch expected{{}, begin->id_slot, [&](double share) { report(first, share); }};
        for (Break& each : breaks_) {
            if (each.after <= first || each.after > first + batch_.view.size()) continue;
            expected.breaks.push_back({each.after - first, nullptr});
            if (!each.checkpoint) continue;
            expected.breaks.back().checkpoint = [&each](size_t bytes, llama_pos from, llama_pos to) {
                each.covered = {from, to};
                each.checkpoint->data_tgt.resize(bytes);
                return each.checkpoint->data_tgt.data();
            };
        }
        if (has_prompt) note_in_flight(first, reported_share_ = 0);
        pymoe_expect_decode(&context_, !has_prompt);
        const int status =
            has_prompt && passes_once(context_) ? process_expected(context_, expected, process) : process();
        pymoe_expect_decode(&context_, false);
        in_flight_.clear();
        for (Break& each : breaks_) {
            if (status == 0 && each.checkpoint)
                std::tie(each.checkpoint->pos_min, each.checkpoint->pos_max) = each.covered;
        }
        return status;
    }

    int in_flight(const server_slot& slot) const {
        const auto found = in_flight_.find(slot.id);
        return found == in_flight_.end() ? 0 : found->second;
    }

    // Of the prompts that are being processed, without what they reuse.
    std::atomic<int> tokens_done{0}, tokens_left{0};

private:
    struct Break {
        int after;
        std::shared_ptr<common_prompt_checkpoint> checkpoint;
        std::pair<llama_pos, llama_pos> covered{INT32_MAX, INT32_MAX};
    };

    // Where a batch finds no cells, upstream purges a slot or halves the batch. A joined one would meet that at another
    // token, and so come to other cells and other bits.
    bool rest_fits(const server_slot& slot) const {
        const int rest = batch_.size() + slot.task->n_tokens() - slot.prompt.n_tokens();
        return SequenceState(context_, slot.id, whole_window_).room() >= rest;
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
    llama_context& context_;
    const bool whole_window_, may_join_;
    const std::function<void(server_slot&)> send_progress_;

    std::vector<Break> breaks_;
    bool extending_ = false;
    std::map<int, int> in_flight_;  // by slot
    double reported_share_ = 0;
    int64_t reported_ms_ = 0;
};

}  // namespace moe
