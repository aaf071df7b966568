// Keeps conversations on the drive, and starts a request from the longest stored prefix of its prompt.
// The server's main thread calls it, between batches. Trouble costs a log line and some recomputing, never a request.
#pragma once

#include <random>

#include "server/lineage.h"
#include "server/prompt_key.h"
#include "server/prompt_tree.h"
#include "server/prompt_writer.h"
#include "server/slot_state.h"

namespace moe {

class PromptStore {
public:
    static constexpr int kBlockTokens = 256;  // in a file, and the fewest that are worth storing
    static constexpr int kMostLasting = 3;    // checkpoints that wait in memory for a slot's next save

    PromptStore(Environment& environment, uint64_t bound, const Contexts& contexts, PromptKey key);
    // Saves what is queued, until that time.
    void close(uint64_t until_ns);

    // Restoring: prompt_store_recall.cpp.

    // Replaces the slot's state if the store gives more than the `own` tokens that it would reuse.
    void recall(int slot, server_prompt& prompt, const server_tokens& wanted, int own,
                const std::function<void(int tokens)>& make_room);

    // Saving.

    // A request goes on from that many of the slot's tokens.
    void follow(server_prompt& prompt, int tokens);
    void add_lasting(server_prompt& prompt, std::shared_ptr<const common_prompt_checkpoint> checkpoint);
    // 0 if they cannot be saved.
    int unsaved_tokens(const server_prompt& prompt) const;
    // Notes all that the slot has now as due.
    void begin_save(int slot, server_prompt& prompt);
    // Queues as much of it as there is room for, or comes by that time.
    void continue_save(int slot, server_prompt& prompt, uint64_t until_ns);

    PromptWriter& writer() { return *writer_; }

    struct Counters {
        std::atomic<uint64_t> read_bytes{0}, restored_tokens{0}, restore_ns{0};
    } counters;

private:
    struct Start {
        int reused = 0;
        std::vector<PromptFile> cells;
        std::optional<PromptFile> head, checkpoint;

        bool needs(const PromptFile& file) const;
    };

    std::string folder_for(const server_prompt& prompt) const { return root_ + "/" + key_.name(prompt.lora); }
    Start find_start(PromptTree& tree, const SlotState& state, const server_tokens& wanted);
    bool restore(PromptTree& tree, const Start& start, SlotState& state, server_prompt& prompt,
                 const server_tokens& wanted);
    void forget_missing(Lineage& lineage);
    void add_checkpoint(Lineage& lineage, std::shared_ptr<const common_prompt_checkpoint> checkpoint, bool lasting);
    bool queue(Lineage& lineage, PromptFile& file, std::string payload);
    void refresh_ages(Lineage& lineage);

    Environment& environment_;
    const std::string root_;
    const uint64_t bound_;
    const Contexts contexts_;
    const PromptKey key_;
    std::mt19937_64 ids_;
    std::map<std::string, PromptTree> trees_;
    std::shared_ptr<PromptWriter> writer_;
};

void log_store(const std::string& line);

}  // namespace moe
