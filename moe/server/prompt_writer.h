// Puts the prompt store's files on the drive, from a thread of its own, and keeps them within their bound.
#pragma once

#include <atomic>
#include <deque>
#include <mutex>

#include "os/environment.h"
#include "server/prompt_file.h"

namespace moe {

class PromptWriter {
public:
    static constexpr uint64_t kQueueBytes = 32 * MiB;

    PromptWriter(Environment& environment, std::string root, uint64_t bound, Log log);
    ~PromptWriter();

    void write(PromptFile file, std::string payload);
    // Files leave in the order of `written_ns`, and within a conversation from its end.
    void set_age(std::vector<PromptFile> files, int64_t written_ns);
    // While the server computes, the drive belongs to the experts.
    void set_gentle(bool gentle);

    bool has_room() const { return queued_bytes_ < kQueueBytes; }
    bool idle() const { return jobs_left_ == 0; }
    // For a while after a write has failed.
    bool resting() const { return environment_.now_ns() < resting_until_; }
    void end_rest() { resting_until_ = 0; }
    // Writes at full speed until the condition holds. False if it does not by that time.
    bool hurry(const std::function<bool()>& holds, uint64_t until_ns);
    // The same, until those of the queued files are written.
    bool finish(const std::function<bool(const PromptFile&)>& needed, uint64_t until_ns);
    // Those that are yet to be written.
    std::vector<PromptFile> queued();
    uint64_t written_bytes() const { return written_bytes_; }

private:
    struct Job {
        std::vector<PromptFile> files;
        std::optional<std::string> payload;  // of the one file; without it, only their times change
    };

    void add(Job job);
    uint64_t step();
    bool write_piece(PromptFile file, std::string_view payload);
    void make_room(uint64_t bytes);
    void close_output();

    Environment& environment_;
    const std::string root_;
    const uint64_t bound_;
    const Log log_;
    const std::unique_ptr<Signal> progress_;

    std::mutex mutex_;
    std::deque<Job> jobs_;
    std::atomic<uint64_t> queued_bytes_{0}, jobs_left_{0}, jobs_done_{0}, written_bytes_{0}, resting_until_{0};
    std::atomic<bool> gentle_{false}, hurried_{false};

    int output_ = -1;
    std::string temporary_;
    uint64_t done_ = 0;                           // of the payload
    uint64_t stored_bytes_ = 0, counted_at_ = 0;  // other servers add to them unseen
    uint64_t paused_until_ = 0;
    bool complained_ = false;
    std::unique_ptr<Worker> worker_;
};

}  // namespace moe
