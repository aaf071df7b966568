// From the drive back into a slot.
#include "io/piece_reader.h"
#include "server/prompt_store.h"

namespace moe {
namespace {

constexpr size_t kFilesAhead = 4;
constexpr uint64_t kMostBytesAhead = 64 * MiB;
constexpr uint64_t kPatienceNs = 10 * kSecond;

// Reads files in order, a few ahead of their use.
class PayloadReader {
public:
    PayloadReader(Environment& environment, std::vector<PromptFile> files)
        : environment_(environment), files_(std::move(files)) {}

    // Good until the next call. Throws an Error about culprit().
    std::string_view next() {
        if (taken_) {
            spare_ = reading_[0].memory();
            reading_.pop_front();
        }
        uint64_t ahead = 0;
        for (size_t i = taken_; i < std::min(files_.size(), taken_ + kFilesAhead) && ahead < kMostBytesAhead; ++i) {
            if (i == taken_ + reading_.size()) start(files_[culprit_ = i]);
            ahead += files_[i].bytes();
        }
        const PromptFile& file = files_[culprit_ = taken_++];
        const std::string_view payload = reading_[0].finish([](uint64_t waited) { return waited > kPatienceNs; });
        checking_ = true;
        file.check(payload);
        checking_ = false;
        return payload;
    }
    const PromptFile& culprit() const { return files_[culprit_]; }
    bool found_damage() const { return checking_; }

private:
    void start(PromptFile& file) {
        file.read_header();  // one that was still queued had no checksum yet
        reading_.emplace_back(environment_, environment_.open(file.path()), file.payload_bytes, std::move(spare_))
            .start(file.header_bytes(), file.payload_bytes);
    }

    Environment& environment_;
    std::vector<PromptFile> files_;
    std::deque<PieceReader> reading_;
    std::shared_ptr<Pages> spare_;
    size_t taken_ = 0, culprit_ = 0;
    bool checking_ = false;
};

}  // namespace

bool PromptStore::Start::needs(const PromptFile& file) const {
    const auto same = [&](const PromptFile& other) { return other.id == file.id; };
    return std::any_of(cells.begin(), cells.end(), same) || (head && same(*head)) || (checkpoint && same(*checkpoint));
}

void PromptStore::recall(int slot, server_prompt& prompt, const server_tokens& wanted, int own,
                         const std::function<void(int)>& make_room) {
    if (own + 1 >= int(wanted.size())) return;
    const std::string folder = folder_for(prompt);
    PromptTree& tree = trees_.try_emplace(folder, folder, log_store).first->second;
    tree.refresh(writer_->queued());
    SlotState state(contexts_, slot);
    for (Start start; (start = find_start(tree, state, wanted)).reused > own; own = 0) {
        const Stopwatch stopwatch(environment_, counters.restore_ns);
        const auto needed = [&](const PromptFile& file) { return start.needs(file); };
        if (!writer_->finish(needed, environment_.now_ns() + kPatienceNs)) return;
        state.clear();
        prompt.clear();
        make_room(start.cells.back().first + int(start.cells.back().marks.size()));
        if (restore(tree, start, state, prompt, wanted)) return;
        state.clear();
    }
}

// Upstream's own rule says how far each state would take a slot, so a restored one goes on as a running one would.
PromptStore::Start PromptStore::find_start(PromptTree& tree, const SlotState& state, const server_tokens& wanted) {
    server_prompt trial;
    trial.tokens = wanted.clone();
    const Marks marks = marks_of(wanted);
    const int reach = state.has_head() && (contexts_.window || !state.divisible())
                          ? contexts_.window + int(llama_n_ubatch(contexts_.target)) + kBlockTokens
                          : 0;
    const PromptFile *best_cells = nullptr, *best_state = nullptr;
    std::tuple<int, bool, int64_t> best{0, false, 0};
    std::vector<const PromptFile*> checkpoints;
    tree.search(marks, reach, [&](const PromptFile& cells, int shared, const PromptFile* file) {
        const bool is_checkpoint = file && file->kind == PromptFile::Kind::Checkpoint;
        if (shared == 0 || (!file && state.has_head())) return;
        if (is_checkpoint) checkpoints.push_back(file);
        trial.checkpoints.assign(is_checkpoint, is_checkpoint ? checkpoint_of(*file, {}) : nullptr);
        const llama_pos first_position = is_checkpoint ? INT32_MAX : file ? file->first_position : 0;
        const int reused =
            file ? trial.get_reuse(shared, shared < int(wanted.size()), contexts_.window, first_position).n_past
                 : shared;
        const std::tuple merit(reused, !is_checkpoint, (file ? *file : cells).written_ns);
        if (merit > best) std::tie(best, best_cells, best_state) = std::tuple(merit, &cells, file);
    });

    Start start;
    if (!(start.reused = std::get<0>(best))) return start;
    start.cells = tree.path_to(*best_cells);
    while (start.cells.back().first >= start.reused) start.cells.pop_back();
    if (best_state) (best_state->kind == PromptFile::Kind::Head ? start.head : start.checkpoint) = *best_state;
    // The next request may have to go back a little.
    for (const PromptFile* file : checkpoints) {
        const auto parent = std::find_if(start.cells.rbegin(), start.cells.rend(),
                                         [&](const PromptFile& cells) { return cells.first < file->first; });
        if (start.head && parent->id == file->parent && file->first <= start.reused &&
            (!start.checkpoint || file->first > start.checkpoint->first))
            start.checkpoint = *file;
    }
    return start;
}

bool PromptStore::restore(PromptTree& tree, const Start& start, SlotState& state, server_prompt& prompt,
                          const server_tokens& wanted) {
    std::vector<PromptFile> files = start.cells;
    const auto lineage = std::make_shared<Lineage>(Lineage{files[0].folder, start.cells});
    for (const auto& file : {start.checkpoint, start.head}) {
        if (file) files.push_back(*file);
        if (file) lineage->stored.push_back({*file, file->kind == PromptFile::Kind::Checkpoint});
    }
    PayloadReader reader(environment_, files);
    std::shared_ptr<common_prompt_checkpoint> checkpoint;
    try {
        for (size_t i = 0; i < start.cells.size(); ++i) {
            const int end = i + 1 < start.cells.size() ? start.cells[i + 1].first : start.reused;
            state.read_cells(reader.next(), wanted.pos_next(end));
            lineage->cells[i].marks.resize(end - start.cells[i].first);
        }
        if (start.checkpoint) checkpoint = checkpoint_of(*start.checkpoint, reader.next());
        if (start.head) state.read_head(reader.next());
        if (!start.head && checkpoint) state.load(*checkpoint);
    } catch (const std::exception& error) {
        tree.reject(reader.culprit(), error, reader.found_damage());
        return false;
    }
    prompt.tokens = wanted.clone();
    prompt.tokens.keep_first(start.reused);
    if (checkpoint) prompt.checkpoints.push_back(checkpoint);
    lineage->wanted = start.reused;
    refresh_ages(*lineage);
    prompt.lineage = lineage;
    for (const PromptFile& file : files) counters.read_bytes += file.bytes();
    counters.restored_tokens += start.reused;
    return true;
}

}  // namespace moe
