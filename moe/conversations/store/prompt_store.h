// Keeps conversations on the drive: when each seat is saved, and who waits for that.
//
// To follow a conversation to the drive, read this, keeper.h, prompt_writer.h and prompt_file.h. recall.h is the way
// back.
#pragma once

#include "conversations/store/recall.h"

namespace moe {

class PromptStore {
public:
    PromptStore(Environment& environment, Seats& seats, StoreOptions options);
    // Saves what it can in a few seconds.
    ~PromptStore();

    Keeper& keeper() { return keeper_; }
    Progress& progress() { return *progress_; }
    std::unique_ptr<Recall> recall(Seat& seat, std::function<void(int cells)> make_room);

    // False while a seat should not enter the next batch, because that could take much unsaved state with it.
    bool may_risk(Seat& seat);
    // Goes on with whatever is due. `awaited` says that some request is held up by the drive.
    void keep_up(bool awaited);

    // Any thread may ask these.
    const RecallCounters& counters() const { return counters_; }
    uint64_t written_bytes() const { return writer_->written_bytes(); }
    // Not 0 while a conversation has yet to be saved.
    int pending() const { return unsaved_ + !writer_->idle(); }

private:
    struct Use {
        uint64_t busy_at = 0;
        bool was_busy = false;
        int followed = -1;  // the request that last had a lineage there
    };

    void notice_shift(Seat& seat, const SeatRequest& request, Use& use);

    Environment& environment_;
    Seats& seats_;
    const Log log_;
    const std::shared_ptr<Progress> progress_;
    const std::shared_ptr<PromptWriter> writer_;
    std::shared_ptr<PromptReader> reader_;
    Keeper keeper_;
    RecallCounters counters_;
    std::map<const Seat*, Use> uses_;
    std::atomic<int> unsaved_{0};
    std::atomic<bool> wants_loop_{false};
    std::unique_ptr<Worker> alarm_;
};

}  // namespace moe
