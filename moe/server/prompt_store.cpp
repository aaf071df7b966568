#include "server/prompt_store.h"

#include <chrono>

#include "include/server_calls.h"
#include "log.h"

namespace moe {
namespace {

using Kind = PromptFile::Kind;

uint64_t fresh_seed() {
    std::random_device source;
    return uint64_t(source()) << 32 | source();
}

PromptFile state_file(Kind kind, int tokens, llama_pos first_position, llama_pos last_position) {
    return {"", 0, 0, kind, tokens, {}, first_position, last_position};
}

void insert_in_order(std::deque<Lineage::State>& states, Lineage::State state) {
    const auto later = [&](const Lineage::State& other) { return other.file.first > state.file.first; };
    states.insert(std::find_if(states.begin(), states.end(), later), std::move(state));
}

template <class States>
bool has(const States& states, Kind kind, int tokens) {
    return std::any_of(states.begin(), states.end(), [&](const Lineage::State& state) {
        return state.file.kind == kind && state.file.first == tokens;
    });
}

}  // namespace

void log_store(const std::string& line) {
    LOG_WRN("prompt-store: %s\n", line.c_str());
}

PromptStore::PromptStore(Environment& environment, uint64_t bound, const Contexts& contexts, PromptKey key)
    : environment_(environment),
      root_(environment.cache_folder() + "/prompts"),
      bound_(bound),
      contexts_(contexts),
      key_(std::move(key)),
      ids_(fresh_seed()),
      writer_(std::make_shared<PromptWriter>(environment, root_, bound, log_store)) {}

void PromptStore::close(uint64_t until_ns) {
    if (!writer_->hurry([this] { return writer_->idle(); }, until_ns)) environment_.keep_forever(writer_);
}

// A copy, because upstream's clones of the prompt share the old one.
void PromptStore::follow(server_prompt& prompt, int tokens) {
    const std::string folder = folder_for(prompt);
    const std::shared_ptr<Lineage> before = std::exchange(prompt.lineage, nullptr);
    if (tokens > 0 && (!before || before->folder != folder)) return;
    prompt.lineage = std::make_shared<Lineage>(tokens ? *before : Lineage{folder});
    prompt.lineage->keep(tokens);
    prompt.lineage->saved_at = environment_.now_ns();
}

void PromptStore::add_lasting(server_prompt& prompt, std::shared_ptr<const common_prompt_checkpoint> checkpoint) {
    if (!prompt.lineage) return;
    auto& due = prompt.lineage->due;
    if (due.size() >= kMostLasting) due.erase(due.begin() + 1);  // the first ends the system prompt
    add_checkpoint(*prompt.lineage, std::move(checkpoint), true);
}

void PromptStore::add_checkpoint(Lineage& lineage, std::shared_ptr<const common_prompt_checkpoint> checkpoint,
                                 bool lasting) {
    const int tokens = int(checkpoint->n_tokens);
    if (has(lineage.stored, Kind::Checkpoint, tokens) || has(lineage.due, Kind::Checkpoint, tokens)) return;
    insert_in_order(lineage.due, {state_file(Kind::Checkpoint, tokens, 0, 0), lasting, std::move(checkpoint)});
}

int PromptStore::unsaved_tokens(const server_prompt& prompt) const {
    if (!prompt.lineage || prompt.n_tokens() < kBlockTokens || writer_->resting()) return 0;
    return prompt.n_tokens() - prompt.lineage->wanted;
}

void PromptStore::forget_missing(Lineage& lineage) {
    std::set<uint64_t> queued;
    for (const PromptFile& file : writer_->queued()) queued.insert(file.id);
    const auto missing = [&](const PromptFile& file) {
        return !queued.count(file.id) && !environment_.exists(file.path());
    };
    const auto gap = std::find_if(lineage.cells.begin(), lineage.cells.end(), missing);
    if (gap != lineage.cells.end()) lineage.keep_stored(gap->first);
    auto& states = lineage.stored;
    states.erase(std::remove_if(states.begin(), states.end(), [&](auto& state) { return missing(state.file); }),
                 states.end());
}

void PromptStore::begin_save(int slot, server_prompt& prompt) {
    if (unsaved_tokens(prompt) <= 0) return;
    const SlotState state(contexts_, slot);
    const int tokens = prompt.n_tokens();
    if (state.last_position() < 0 ||
        (prompt.tokens[tokens - 1] != LLAMA_TOKEN_NULL && state.last_position() + 1 != prompt.tokens.pos_next()))
        return prompt.lineage.reset();  // a batch has failed
    Lineage& lineage = *prompt.lineage;
    forget_missing(lineage);
    if (!state.divisible()) {
        writer_->set_age(lineage.cells, 0);
        lineage.keep_stored(0);
    }
    lineage.wanted = tokens;
    lineage.saved_at = environment_.now_ns();

    // The last head and the checkpoint before it are superseded. They stay for as long as there is room.
    const auto passing = [](const Lineage::State& each) { return !each.lasting; };
    const int newest = prompt.checkpoints.empty() ? -1 : int(prompt.checkpoints.back()->n_tokens);
    const auto kept = std::partition(lineage.stored.begin(), lineage.stored.end(), [&](const Lineage::State& each) {
        return each.lasting || (each.file.kind == Kind::Checkpoint && each.file.first == newest);
    });
    std::for_each(kept, lineage.stored.end(), [&](const Lineage::State& each) { writer_->set_age({each.file}, 0); });
    lineage.stored.erase(kept, lineage.stored.end());
    lineage.due.erase(std::remove_if(lineage.due.begin(), lineage.due.end(), passing), lineage.due.end());
    refresh_ages(lineage);
    if (!state.has_head()) return;

    if (lineage.cells.empty() && newest >= 0) add_checkpoint(lineage, prompt.checkpoints.front(), true);
    if (newest >= 0) add_checkpoint(lineage, prompt.checkpoints.back(), false);
    insert_in_order(lineage.due, {state_file(Kind::Head, tokens, state.first_position(), state.last_position()), false,
                                  nullptr, std::make_shared<std::string>(state.head())});
}

void PromptStore::refresh_ages(Lineage& lineage) {
    lineage.saving_ns = std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
    std::vector<PromptFile> files = lineage.cells;
    for (const Lineage::State& state : lineage.stored) files.push_back(state.file);
    writer_->set_age(std::move(files), lineage.saving_ns);
}

void PromptStore::continue_save(int slot, server_prompt& prompt, uint64_t until_ns) {
    const auto room = [this] { return writer_->has_room(); };
    if (!prompt.lineage || !prompt.lineage->saving() || writer_->resting() || (!until_ns && !room())) return;
    const SlotState state(contexts_, slot);
    const Marks marks = marks_of(prompt.tokens);
    Lineage& lineage = *prompt.lineage;
    if (int(marks.size()) < lineage.wanted ||
        (!state.divisible() && lineage.cells.empty() && lineage.wanted < prompt.n_tokens()))
        return prompt.lineage.reset();
    while (lineage.saving() && !writer_->resting() && (until_ns ? writer_->hurry(room, until_ns) : room())) {
        const int first = lineage.stored_tokens();
        if (!lineage.due.empty() && lineage.due[0].file.first <= first) {
            Lineage::State next = std::move(lineage.due[0]);
            lineage.due.pop_front();
            if (next.checkpoint) {
                next.file.first_position = next.checkpoint->pos_min;
                next.file.last_position = next.checkpoint->pos_max;
            }
            if (next.file.last_position == INT32_MAX) continue;  // its batch failed
            std::string payload = next.checkpoint ? payload_of(*next.checkpoint) : *next.head;
            if (queue(lineage, next.file, std::move(payload))) lineage.stored.push_back({next.file, next.lasting});
            continue;
        }
        int end = state.divisible() ? std::min(first + kBlockTokens, lineage.wanted) : lineage.wanted;
        while (continues_image(marks, end)) ++end;
        PromptFile file{"", 0, 0, Kind::Cells, first, {marks.begin() + first, marks.begin() + end}};
        std::optional<std::string> payload = state.cells(prompt.tokens, first, end);
        if (!payload || !queue(lineage, file, std::move(*payload))) return prompt.lineage.reset();
        lineage.cells.push_back(std::move(file));
    }
}

// False if the conversation would push its own start out, or if a lost worker has left zeros in the payload.
bool PromptStore::queue(Lineage& lineage, PromptFile& file, std::string payload) {
    file.folder = lineage.folder;
    file.id = ids_() | 1;
    file.written_ns = lineage.saving_ns;
    file.payload_bytes = payload.size();
    uint64_t bytes = file.bytes();
    for (const Lineage::State& state : lineage.stored) bytes += state.file.bytes();
    for (const PromptFile& cells : lineage.cells) {
        bytes += cells.bytes();
        if (cells.first < file.first) file.parent = cells.id;
    }
    if (bytes > bound_ - bound_ / 32 || !lost_worker().empty()) return false;
    writer_->write(file, std::move(payload));
    return true;
}

}  // namespace moe
