#include "conversations/store/recall.h"

#include <utility>

namespace moe {
namespace {

using Kind = PromptFile::Kind;

// For a drive that gives nothing: about as long as the tokens that it could spare might take.
uint64_t patience_for(int tokens) {
    return std::clamp(tokens * 20 * kMillisecond, 3 * kSecond, 10 * kSecond);
}

}  // namespace

Recall::Recall(Parts parts, Seat& seat)
    : parts_(std::move(parts)),
      seat_(seat),
      own_(seat.reusable_by(seat)),
      patience_ns_(patience_for(seat.request()->tokens - own_)) {
    search_->folder = parts_.keeper.folder_of(seat.key());
    if (const std::string inherited = seat.inherited_key(); !inherited.empty())
        search_->inherited_folder = parts_.keeper.folder_of(inherited);
    search_->prompt = seat.asked();
    search_->reach = parts_.kind.reach;
    parts_.reader.start(search_);
}

Recall::~Recall() {
    drop_fetch();
}

void Recall::drop_fetch() {
    if (fetch_) std::exchange(fetch_, nullptr)->cancel();
    parts_.reader.wake();
    if (std::exchange(filling_, false)) seat_.clear();
}

void Recall::complain(const std::string& trouble) {
    if (!trouble.empty() && !std::exchange(complained_, true)) parts_.log(trouble);
}

bool Recall::advance() {
    while (search_->done) {
        complain(search_->found.trouble);
        if (!fetch_ && !begin_fetch()) return true;
        std::optional<PromptReader::Fetch::Failure> failure = fetch_->failure();
        try {
            while (!failure && parts_.reader.use_next(
                                   *fetch_, [this](size_t place, std::string_view payload) { use(place, payload); })) {
                if (++used_ < fetch_->files().size()) continue;
                finish();
                return true;
            }
        } catch (const std::exception& error) {
            const PromptFile& file = *fetch_->files()[used_];
            failure = {file.id, "doing without " + file.path() + " for one request: " + error.what()};
        }
        if (!failure) break;
        complain(failure->trouble);
        failed_.insert(failure->id);
        drop_fetch();
    }
    if (parts_.reader.work().stuck_ns() <= patience_ns_) return false;
    complain("doing without the store for one request: the drive does not answer");
    drop_fetch();
    return true;
}

int Recall::most_shared() const {
    int most = 0;
    if (!search_->done) return most;
    for (const Survey::Way& way : search_->found.ways) most = std::max(most, way.shared);
    return most;
}

bool Recall::is_whole(const Survey::Way& way) const {
    if (way.state && failed_.count(way.state->id)) return false;
    for (uint64_t id = way.cells->id; id && !failed_.empty(); id = search_->found.cells.at(id)->parent) {
        if (failed_.count(id)) return false;
    }
    return true;
}

// The server's own rule says how far each state would take a seat, so a restored one goes on as a running one would.
Recall::Choice Recall::choose() const {
    const Survey& survey = search_->found;
    const Survey::Way* best = nullptr;
    std::tuple<int, bool, int64_t> best_merit{0, true, INT64_MAX};
    for (const Survey::Way& way : survey.ways) {
        if (way.shared == 0 || bool(way.state) != parts_.kind.has_head) continue;
        const std::tuple merit(way.state ? seat_.reusable_with(way.shared, *way.state) : way.shared,
                               !way.state || way.state->kind == Kind::Head,
                               (way.state ? way.state : way.cells)->written_ns);
        if (merit > best_merit && is_whole(way)) std::tie(best, best_merit) = std::tuple(&way, merit);
    }
    Choice choice;
    if (!best) return choice;
    choice.reused = std::get<0>(best_merit);
    for (uint64_t id = best->cells->id; id; id = survey.cells.at(id)->parent) {
        if (survey.cells.at(id)->first < choice.reused) choice.cells.push_back(survey.cells.at(id));
    }
    std::reverse(choice.cells.begin(), choice.cells.end());
    if (best->state) (best->state->kind == Kind::Head ? choice.head : choice.checkpoint) = best->state;
    // The next request may have to go back a little.
    for (const Survey::Way& way : survey.ways) {
        const SharedPromptFile& file = way.state;
        if (!choice.head || !file || file->kind != Kind::Checkpoint || file->first > choice.reused ||
            failed_.count(file->id))
            continue;
        const auto parent = std::find_if(choice.cells.rbegin(), choice.cells.rend(),
                                         [&](auto& cells) { return cells->first < file->first; });
        if ((*parent)->id == file->parent && (!choice.checkpoint || file->first > choice.checkpoint->first))
            choice.checkpoint = file;
    }
    return choice;
}

bool Recall::begin_fetch() {
    choice_ = choose();
    if (choice_.reused <= own_) return false;
    std::vector<SharedPromptFile> files = choice_.cells;
    for (const SharedPromptFile& file : {choice_.checkpoint, choice_.head}) {
        if (file) files.push_back(file);
    }
    parts_.keeper.renew(files);  // now, or what is being written could evict them
    parts_.reader.start(fetch_ = std::make_shared<PromptReader::Fetch>(std::move(files)));
    used_ = 0;
    began_ns_ = parts_.environment.now_ns();
    return true;
}

void Recall::use(size_t place, std::string_view payload) {
    if (!std::exchange(filling_, true)) seat_.clear();
    own_ = 0;
    const PromptFile& file = *fetch_->files()[place];
    if (file.kind == Kind::Head) return seat_.read_head(payload);
    if (file.kind == Kind::Checkpoint) return seat_.read_checkpoint(file, payload, !choice_.head);
    parts_.make_room(int(file.marks.size()));
    seat_.read_cells(payload, choice_.end_of(place));
}

void Recall::finish() {
    const auto lineage = std::make_shared<Lineage>(Lineage{search_->folder});
    for (const SharedPromptFile& file : fetch_->files()) {
        if (file->kind == Kind::Cells)
            lineage->cells.push_back({file, choice_.end_of(lineage->cells.size())});
        else
            lineage->states.push_back({file, file->kind == Kind::Checkpoint});
        parts_.counters.read_bytes += file->bytes();
    }
    lineage->wanted = choice_.reused;
    if (choice_.cells[0]->folder != lineage->folder) lineage->keep(0);  // so that it is saved whole, as its own
    seat_.finish_restore(choice_.reused);
    seat_.set_lineage(lineage);
    filling_ = false;
    parts_.counters.restored_tokens += choice_.reused;
    parts_.counters.restore_ns += parts_.environment.now_ns() - began_ns_;
}

}  // namespace moe
