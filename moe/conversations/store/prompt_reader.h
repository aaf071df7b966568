// Searches the prompt store and reads its files, from a thread of its own. No call waits for the drive.
#pragma once

#include <list>

#include "conversations/store/prompt_tree.h"
#include "conversations/store/prompt_writer.h"
#include "engine/io/piece_reader.h"

namespace moe {

class PromptReader {
public:
    struct Search {
        std::string folder, inherited_folder;  // the second may be empty
        Marks prompt;
        int reach = 0;
        Survey found = {};  // once it is done
        std::atomic<bool> done{false};
    };

    // Files in order, read a few ahead of their use.
    class Fetch {
    public:
        struct Piece {
            std::string_view payload;
            std::shared_ptr<Pages> memory;
            PromptWriter::Payload queued;
        };
        struct Failure {
            uint64_t id;
            std::string trouble;  // empty if the file is just missing
        };

        explicit Fetch(std::vector<SharedPromptFile> files) : files_(std::move(files)) {}
        const std::vector<SharedPromptFile>& files() const { return files_; }
        std::optional<Failure> failure();
        void cancel() { cancelled_ = true; }

    private:
        friend class PromptReader;

        const std::vector<SharedPromptFile> files_;
        std::mutex mutex_;
        std::deque<Piece> ready_;
        size_t used_ = 0;
        std::shared_ptr<Pages> spare_;  // that has been faulted in
        std::optional<Failure> failure_;
        std::atomic<bool> cancelled_{false};
    };

    PromptReader(Environment& environment, std::shared_ptr<PromptWriter> writer, std::shared_ptr<Progress> progress);

    // One that its caller has let go of is not begun.
    void start(const std::shared_ptr<Search>& search);
    void start(std::shared_ptr<Fetch> fetch);
    // Gives `use` the next file's payload, if that has come.
    bool use_next(Fetch& fetch, const std::function<void(size_t place, std::string_view payload)>& use);

    const DriveWork& work() const { return work_; }
    // Has it notice that a fetch is cancelled.
    void wake() { worker_->wake(); }
    bool idle() const { return jobs_left_ == 0; }

private:
    struct Reading {
        PromptWriter::Payload queued;
        std::unique_ptr<PieceReader> from_drive;
    };
    struct Job {
        std::weak_ptr<Search> search;
        std::shared_ptr<Fetch> fetch;
        std::deque<Reading> reading = {};
        size_t read = 0;
    };
    enum class Outcome { Done, More, Blocked };

    void add(Job job);
    uint64_t step();
    void run(Search& search);
    Outcome advance(Job& job);
    Reading begin_reading(Fetch& fetch, const PromptFile& file);
    PromptTree& tree_of(const std::string& folder);

    Environment& environment_;
    const std::shared_ptr<PromptWriter> writer_;
    DriveWork work_;
    std::mutex mutex_;
    std::list<Job> added_;
    std::atomic<int> jobs_left_{0};

    // The thread's own.
    std::list<Job> jobs_;
    std::map<std::string, PromptTree> trees_;
    std::unique_ptr<Worker> worker_;
};

}  // namespace moe
