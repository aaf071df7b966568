// One slot's state in the model and in its draft, as the payloads of the prompt store's files.
#pragma once

#include "bind/llama/calls.h"
#include "conversations/store/prompt_file.h"
#include "server-slot-sched.h"
#include "speculative.h"

namespace moe {

struct Contexts {
    llama_context *target, *draft;  // the second may be null
    common_speculative* speculation;
    bool whole_window;
    int window;  // as server_prompt::get_reuse() takes it
};

// Reading throws an Error if the payload does not fit.
class SlotState {
public:
    SlotState(const Contexts& contexts, int slot);

    bool divisible() const { return target_.divisible() && (!draft_ || draft_->divisible()); }
    bool has_head() const { return target_.has_head() || (draft_ && draft_->has_head()); }
    llama_pos first_in_head() const { return target_.first_in_head(); }
    llama_pos last_position() const;

    // Throws an Error if some are gone.
    std::string cells(const server_tokens& tokens, int first, int end) const;
    void read_cells(std::string_view payload, llama_pos end);
    std::string head() const;
    void read_head(std::string_view payload);
    void load(const common_prompt_checkpoint& checkpoint) const;

private:
    const Contexts& contexts_;
    const int slot_;
    SequenceState target_;
    std::optional<SequenceState> draft_;
};

std::string payload_of(const common_prompt_checkpoint& checkpoint);
// An empty payload gives one without data.
std::shared_ptr<common_prompt_checkpoint> checkpoint_of(const PromptFile& file, std::string_view payload);

// They end before an image that has no hash of its contents.
Marks marks_of(const server_tokens& tokens);

}  // namespace moe
