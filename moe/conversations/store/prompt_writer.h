// Puts the prompt store's files on the drive, from a thread of its own, and keeps them within their bound.
// No call waits for the drive.
#pragma once

#include <deque>
#include <mutex>

#include "conversations/store/drive_work.h"
#include "conversations/store/model_notes.h"
#include "conversations/store/store_bound.h"

namespace moe {

class PromptWriter {
public:
    // A file that a conversation counts on, and that is not there.
    struct Loss {
        enum class Cause {
            Missing,  // it was evicted or removed, some time ago
            Failed,   // the drive would not take it
            Dropped,  // the store is full of newer ones, or its parent has gone
        };
        uint64_t id;
        Cause cause;
    };
    using Payload = std::shared_ptr<const std::string>;

    PromptWriter(Environment& environment, const std::string& root, uint64_t bound, std::shared_ptr<Progress> progress,
                 Log log, NotedModel model = {});
    ~PromptWriter();

    // `parent` is null for a root.
    void write(SharedPromptFile file, SharedPromptFile parent, std::string payload);
    // Files leave in the order of these dates, and within a conversation from its end. It goes ahead of any writing.
    void set_date(std::vector<SharedPromptFile> files, uint64_t date_ns);
    // Whether all those dates are set, and so the missing files known.
    bool dated() const { return datings_left_ == 0; }
    std::vector<Loss> take_losses();

    // While the server computes, the drive belongs to the experts.
    void set_gentle(bool gentle);
    // No write is tried twice from now on.
    void hurry_to_close();

    uint64_t queued_bytes() const { return queued_bytes_; }
    bool idle() const { return jobs_left_ == 0 && dated(); }
    // Since it has given up on a file, until it next writes one.
    bool failing() const { return failing_; }
    const DriveWork& work() const { return work_; }
    uint64_t written_bytes() const { return written_bytes_; }

    // Those that are yet to be written can be read from here. Any thread may ask.
    std::vector<SharedPromptFile> queued();
    Payload queued_payload(uint64_t id);

private:
    struct Job {
        SharedPromptFile file, parent;
        Payload payload;
        uint64_t date_ns;
    };
    struct Dating {
        std::vector<SharedPromptFile> files;
        uint64_t date_ns;
    };

    uint64_t step();
    void set_dates();
    void advance(const Job& job);
    bool begin_file(const Job& job);
    bool end_file(const Job& job);
    void fail(const std::exception& error);
    void close_output();
    void finish_job(std::optional<Loss::Cause> loss);

    Environment& environment_;
    const Log log_;
    DriveWork work_;

    std::mutex mutex_;
    std::deque<Job> jobs_;
    std::deque<Dating> datings_;
    std::vector<Loss> losses_;
    std::atomic<uint64_t> queued_bytes_{0}, jobs_left_{0}, datings_left_{0}, written_bytes_{0};
    std::atomic<bool> gentle_{false}, closing_{false}, failing_{false};

    // The thread's own.
    StoreBound bound_;
    ModelNotes notes_;
    std::unique_ptr<Output> output_;
    std::string temporary_;
    uint64_t done_ = 0;  // of the payload
    uint64_t gentle_until_ = 0, retry_at_ = 0;
    int failures_ = 0;  // in a row
    std::unique_ptr<Worker> worker_;
};

}  // namespace moe
