// From a seat to the drive: which of its state is saved, and in which files. No call waits for the drive.
#pragma once

#include <random>

#include "conversations/store/lineage.h"
#include "conversations/store/prompt_writer.h"

namespace moe {

struct StoreOptions {
    std::string root;
    uint64_t bound;
    Log log;                          // from any thread, and for as long as the process lives
    uint64_t queue_bytes = 32 * MiB;  // that may wait in memory to be written
    NotedModel model = {};
};

class Keeper {
public:
    static constexpr int kBlockTokens = 256;  // in a file, and the fewest that are worth storing
    static constexpr int kMostLasting = 3;    // checkpoints that wait in memory for a seat's next save

    enum class Need {
        Soon,        // it would be better saved, and the state stays
        LastChance,  // the state is about to go
    };

    Keeper(Environment& environment, Seats& seats, StoreOptions options, PromptWriter& writer);

    std::string folder_of(const std::string& key) const { return options_.root + "/" + key; }

    // The seat's request goes on from that many tokens, of which the first `shared` have not been moved.
    void follow(Seat& seat, int tokens, int shared);
    void add_lasting(Seat& seat, Checkpoint checkpoint);
    // Marks them as just used, and returns that date.
    uint64_t renew(std::vector<SharedPromptFile> files);

    // Whether it has state that can be stored, and is not yet queued.
    bool has_unsaved(const Seat& seat) const;
    // Notes all that the seat has now as due.
    void begin_save(Seat& seat);
    // Queues as much of that as there is room for.
    void continue_save(Seat& seat);
    // Does both. True once all is queued, or it is not worth waiting longer; until then, call it again.
    bool settle(Seat& seat, Need need);
    // The state goes now, whatever is left.
    void abandon(Seat& seat, const std::string& reason);
    void take_losses();

private:
    int storable_tokens(const Seat& seat) const;
    void supersede_states(Lineage& lineage, int newest_checkpoint);
    void add_checkpoint(Lineage& lineage, Checkpoint checkpoint, bool lasting);
    void queue_state(Seat& seat, Lineage& lineage);
    void queue_cells(Seat& seat, Lineage& lineage, const Marks& marks);
    SharedPromptFile queue(Lineage& lineage, PromptFile file, std::string payload, uint64_t bytes_to_come);
    void stop(const Seat& seat, Lineage& lineage, const std::string& reason);

    Environment& environment_;
    Seats& seats_;
    const StoreOptions options_;
    PromptWriter& writer_;
    std::mt19937_64 ids_;
};

}  // namespace moe
