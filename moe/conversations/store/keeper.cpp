#include "conversations/store/keeper.h"

#include <utility>

namespace moe {
namespace {

using Kind = PromptFile::Kind;
using Cause = PromptWriter::Loss::Cause;

// Of the writer's time, which another seat's long batch does not use up.
constexpr uint64_t kShortWaitNs = 3 * kSecond, kLongWaitNs = 30 * kSecond, kStuckNs = 5 * kSecond;
constexpr uint64_t kDatingNs = 100 * kMillisecond;

void insert_in_order(std::deque<Lineage::Due>& states, Lineage::Due state) {
    const auto later = [&](const Lineage::Due& other) { return other.tokens > state.tokens; };
    states.insert(std::find_if(states.begin(), states.end(), later), std::move(state));
}

// A child shares its parent's.
std::shared_ptr<Lineage> own_lineage(const Seat& seat) {
    const std::optional<SeatRequest> request = seat.request();
    return request && request->child ? nullptr : seat.lineage();
}

}  // namespace

Keeper::Keeper(Environment& environment, Seats& seats, StoreOptions options, PromptWriter& writer)
    : environment_(environment),
      seats_(seats),
      options_(std::move(options)),
      writer_(writer),
      ids_(environment.random_seed()) {}

// A copy, because the server's clones of the state share the old one.
void Keeper::follow(Seat& seat, int tokens, int shared) {
    const std::string folder = folder_of(seat.key());
    const std::shared_ptr<Lineage> before = seat.lineage();
    const bool known = before && before->folder == folder;
    const auto lineage = std::make_shared<Lineage>(known && tokens ? *before : Lineage{folder});
    if (!known) lineage->sound = 0;
    if (tokens > shared) lineage->sound = std::min(lineage->sound, shared);
    if (tokens <= lineage->sound) lineage->sound = INT_MAX;
    lineage->told &= tokens >= kBlockTokens && 2 * tokens >= lineage->wanted;  // or it is another conversation
    lineage->keep(std::min(tokens, lineage->sound));
    lineage->to_be_stored = seat.request()->cached;
    lineage->saved_at = environment_.now_ns();
    lineage->wait.reset();
    lineage->given_up_at = -1;
    seat.set_lineage(lineage);
    if (lineage->to_be_stored && lineage->sound < INT_MAX && seat.request()->tokens >= kBlockTokens)
        stop(seat, *lineage,
             format("its state from token %d on was shifted, or loaded from elsewhere", lineage->sound));
}

void Keeper::add_lasting(Seat& seat, Checkpoint checkpoint) {
    const std::shared_ptr<Lineage> lineage = own_lineage(seat);
    if (!lineage || !lineage->to_be_stored || checkpoint.tokens > lineage->sound) return;
    auto& due = lineage->due;
    const auto lasting = [](const Lineage::Due& each) { return each.lasting; };
    if (std::count_if(due.begin(), due.end(), lasting) >= kMostLasting)  // the first ends the system prompt
        due.erase(std::find_if(std::find_if(due.begin(), due.end(), lasting) + 1, due.end(), lasting));
    add_checkpoint(*lineage, std::move(checkpoint), true);
}

void Keeper::add_checkpoint(Lineage& lineage, Checkpoint checkpoint, bool lasting) {
    const auto stored = [&](const Lineage::Stored& each) {
        return each.file->kind == Kind::Checkpoint && each.file->first == checkpoint.tokens;
    };
    const auto due = [&](const Lineage::Due& each) { return !each.head && each.tokens == checkpoint.tokens; };
    if (checkpoint.tokens > 0 && std::none_of(lineage.states.begin(), lineage.states.end(), stored) &&
        std::none_of(lineage.due.begin(), lineage.due.end(), due))
        insert_in_order(lineage.due, {checkpoint.tokens, lasting, nullptr, checkpoint});
}

uint64_t Keeper::renew(std::vector<SharedPromptFile> files) {
    const uint64_t date_ns = environment_.date_ns();
    writer_.set_date(std::move(files), date_ns);
    return date_ns;
}

// Cells are of no use without a head that is sound too.
int Keeper::storable_tokens(const Seat& seat) const {
    const std::shared_ptr<Lineage> lineage = own_lineage(seat);
    if (!lineage || !lineage->to_be_stored || (seats_.kind().has_head && seat.tokens() > lineage->sound)) return 0;
    const int tokens = std::min(seat.tokens(), lineage->sound);
    return tokens < kBlockTokens ? 0 : tokens;
}

bool Keeper::has_unsaved(const Seat& seat) const {
    const std::shared_ptr<Lineage> lineage = own_lineage(seat);
    return lineage && (lineage->saving || storable_tokens(seat) > lineage->wanted);
}

// The last head and the checkpoint before it stay for as long as there is room.
void Keeper::supersede_states(Lineage& lineage, int newest_checkpoint) {
    std::vector<SharedPromptFile> superseded;
    Lineage::erase_if(lineage.states, [&](const Lineage::Stored& each) {
        const bool stays =
            each.lasting || (each.file->kind == Kind::Checkpoint && each.file->first == newest_checkpoint);
        if (!stays) superseded.push_back(each.file);
        return !stays;
    });
    writer_.set_date(std::move(superseded), 0);
    Lineage::erase_if(lineage.due, [](const Lineage::Due& each) { return !each.lasting; });
}

void Keeper::begin_save(Seat& seat) {
    const std::shared_ptr<Lineage> lineage = own_lineage(seat);
    const int tokens = storable_tokens(seat);
    if (!lineage || tokens <= lineage->wanted) return;
    if (!seats_.kind().divisible) {
        writer_.set_date(lineage->files(), 0);
        lineage->keep_stored(0);
    }
    lineage->wanted = tokens;
    lineage->saving = true;
    lineage->saved_at = environment_.now_ns();
    const std::vector<Checkpoint> checkpoints = seat.checkpoints();
    supersede_states(*lineage, checkpoints.empty() ? -1 : checkpoints.back().tokens);
    lineage->date_ns = renew(lineage->files());
    if (!seats_.kind().has_head) return;

    if (lineage->cells.empty() && !checkpoints.empty()) add_checkpoint(*lineage, checkpoints.front(), true);
    if (!checkpoints.empty()) add_checkpoint(*lineage, checkpoints.back(), false);
    try {
        insert_in_order(lineage->due, {tokens, false, std::make_shared<StateBytes>(seat.write_head()), {}});
    } catch (const std::exception& error) {
        stop(seat, *lineage, error.what());
    }
}

void Keeper::continue_save(Seat& seat) {
    const std::shared_ptr<Lineage> lineage = own_lineage(seat);
    if (!lineage || !lineage->saving) return;
    // A state that comes as one piece has moved on meanwhile, so the next save has to take it.
    if (!seats_.kind().divisible && lineage->cells.empty() && lineage->wanted != seat.tokens()) {
        lineage->saving = false;
        return;
    }
    try {
        std::optional<Marks> marks;
        for (;;) {
            const bool state_is_next = !lineage->due.empty() && lineage->due[0].tokens <= lineage->stored_tokens();
            lineage->saving = state_is_next || lineage->stored_tokens() < lineage->wanted;
            if (!lineage->saving || writer_.queued_bytes() >= options_.queue_bytes) return;
            if (!state_is_next && !marks) marks = seat.marks();
            state_is_next ? queue_state(seat, *lineage) : queue_cells(seat, *lineage, *marks);
        }
    } catch (const std::exception& error) {
        stop(seat, *lineage, error.what());
    }
}

void Keeper::queue_state(Seat& seat, Lineage& lineage) {
    const Lineage::Due next = std::move(lineage.due[0]);
    lineage.due.pop_front();
    std::optional<StateBytes> state = next.head ? *next.head : seat.write(next.checkpoint);
    if (!state) return;
    PromptFile file{"",
                    0,
                    0,
                    next.head ? Kind::Head : Kind::Checkpoint,
                    next.tokens,
                    {},
                    state->first_position,
                    state->last_position};
    lineage.states.push_back({queue(lineage, std::move(file), std::move(state->payload), 0), next.lasting});
}

void Keeper::queue_cells(Seat& seat, Lineage& lineage, const Marks& marks) {
    const int first = lineage.stored_tokens();
    int end = seats_.kind().divisible ? std::min(first + kBlockTokens, lineage.wanted) : lineage.wanted;
    if (end > int(marks.size())) throw Error("it has an image without a hash");
    while (continues_image(marks, end)) ++end;
    std::string payload = seat.write_cells(first, end);
    // With a head, they would push others out for nothing unless all up to the next one fit.
    const uint64_t to_come =
        lineage.due.empty() ? 0 : payload.size() / (end - first) * std::max(0, lineage.due[0].tokens - end);
    PromptFile file{"", 0, 0, Kind::Cells, first, {marks.begin() + first, marks.begin() + end}};
    lineage.cells.push_back({queue(lineage, std::move(file), std::move(payload), to_come), end});
}

SharedPromptFile Keeper::queue(Lineage& lineage, PromptFile file, std::string payload, uint64_t bytes_to_come) {
    SharedPromptFile parent;
    for (const Lineage::Cells& cells : lineage.cells) parent = cells.file->first < file.first ? cells.file : parent;
    file.folder = lineage.folder;
    file.parent = parent ? parent->id : 0;
    file.id = ids_() | 1;
    file.written_ns = lineage.date_ns;
    file.payload_bytes = payload.size();
    uint64_t bytes = file.bytes() + bytes_to_come;
    for (const SharedPromptFile& each : lineage.files()) bytes += each->bytes();
    if (bytes > StoreBound::most_for_one(options_.bound))
        throw Error("it is larger than the store's " + format_size(options_.bound) + ": raise ONEBIT_MOE_PROMPT_STORE");
    const auto shared = std::make_shared<const PromptFile>(std::move(file));
    writer_.write(shared, std::move(parent), std::move(payload));
    return shared;
}

// Until the conversation's next turn.
void Keeper::stop(const Seat& seat, Lineage& lineage, const std::string& reason) {
    lineage.saving = false;
    Lineage::erase_if(lineage.due, [](const Lineage::Due& each) { return !each.lasting; });
    if (!std::exchange(lineage.told, true))
        options_.log(format("the conversation in seat %d is not saved whole: ", seat.number()) + reason);
}

bool Keeper::settle(Seat& seat, Need need) {
    const bool dated = writer_.dated();
    take_losses();
    const std::shared_ptr<Lineage> lineage = own_lineage(seat);
    if (!lineage || lineage->given_up_at == seat.tokens() || (!lineage->wait && !has_unsaved(seat))) return true;
    const bool begins = !lineage->wait, had_files = !begins || !lineage->cells.empty();
    if (begins) lineage->wait = {environment_.now_ns(), writer_.work().busy_ns()};
    lineage->wait->stands = true;
    if (begins || (need == Need::LastChance && !writer_.failing())) begin_save(seat);
    continue_save(seat);

    // Its earlier files may turn out to be missing, and then they are written again.
    const bool checked =
        (!begins && dated) || !had_files || environment_.now_ns() - lineage->wait->since_ns > kDatingNs;
    const uint64_t waited = writer_.work().busy_ns() - lineage->wait->writers_busy_ns;
    const bool slow =
        writer_.work().stuck_ns() > kStuckNs || waited > (need == Need::Soon ? kShortWaitNs : kLongWaitNs);
    if ((lineage->saving || !checked) && !slow) return false;
    lineage->wait.reset();
    if (need == Need::Soon) return true;
    if (lineage->saving) stop(seat, *lineage, "the drive is too slow, and another request needs its place");
    lineage->given_up_at = seat.tokens();
    return true;
}

void Keeper::abandon(Seat& seat, const std::string& reason) {
    const std::shared_ptr<Lineage> lineage = own_lineage(seat);
    if (!lineage || lineage->given_up_at == seat.tokens()) return;
    begin_save(seat);
    continue_save(seat);
    if (lineage->saving) stop(seat, *lineage, reason);
}

void Keeper::take_losses() {
    for (const auto& [id, cause] : writer_.take_losses()) {
        for (Seat* seat : seats_.all()) {
            const std::shared_ptr<Lineage> lineage = own_lineage(*seat);
            if (!lineage) continue;
            const std::vector<SharedPromptFile> files = lineage->files();
            const auto lost =
                std::find_if(files.begin(), files.end(), [id = id](auto& file) { return file->id == id; });
            if (lost == files.end()) continue;
            if ((*lost)->kind == Kind::Cells) lineage->keep_stored((*lost)->first);
            Lineage::erase_if(lineage->states, [&](const Lineage::Stored& each) { return each.file == *lost; });
            if (cause == Cause::Dropped) {
                stop(*seat, *lineage, "the store is full of conversations that were used since, or was cleared");
                continue;
            }
            lineage->saving = false;
            lineage->wanted = 0;  // so that a new save begins
        }
    }
}

}  // namespace moe
