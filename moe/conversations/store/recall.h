// From the drive back into a seat: one request's search for its longest stored prefix, and the restore.
// Trouble costs a log line and some recomputing, never the request.
#pragma once

#include "conversations/store/keeper.h"
#include "conversations/store/prompt_reader.h"

namespace moe {

struct RecallCounters {
    std::atomic<uint64_t> read_bytes{0}, restored_tokens{0}, restore_ns{0};
};

class Recall {
public:
    struct Parts {
        Environment& environment;
        Keeper& keeper;
        PromptReader& reader;
        RecallCounters& counters;
        StateKind kind;
        std::function<void(int cells)> make_room;
        Log log;
    };

    // It replaces the seat's state if the store has more of the request than that.
    Recall(Parts parts, Seat& seat);
    // Empties a seat that it has only begun to fill.
    ~Recall();
    Recall(const Recall&) = delete;

    // Uses whatever has been read. True once it is over.
    bool advance();
    // The most of the prompt that any stored one has, whether or not that can be restored.
    int most_shared() const;

private:
    struct Choice {
        int reused = 0;
        std::vector<SharedPromptFile> cells;
        SharedPromptFile checkpoint, head;

        int end_of(size_t place) const { return place + 1 < cells.size() ? cells[place + 1]->first : reused; }
    };

    bool is_whole(const Survey::Way& way) const;
    Choice choose() const;
    bool begin_fetch();
    void use(size_t place, std::string_view payload);
    void finish();
    void drop_fetch();
    void complain(const std::string& trouble);

    const Parts parts_;
    Seat& seat_;
    int own_;  // tokens that the seat's own state gives
    const uint64_t patience_ns_;
    const std::shared_ptr<PromptReader::Search> search_ = std::make_shared<PromptReader::Search>();
    std::set<uint64_t> failed_;
    Choice choice_;
    std::shared_ptr<PromptReader::Fetch> fetch_;
    size_t used_ = 0;  // of its files
    uint64_t began_ns_ = 0;
    bool filling_ = false, complained_ = false;
};

}  // namespace moe
