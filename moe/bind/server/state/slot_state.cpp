#include "bind/server/state/slot_state.h"

#include <cstring>

#include "bind/upstream_size.h"

namespace moe {
namespace {

// A payload is a row of sections, each after its length.
template <class Write>
void add_section(std::string& payload, Write write) {
    const size_t start = payload.size();
    payload.resize(start + sizeof(uint64_t));
    write();
    const uint64_t length = payload.size() - start - sizeof length;
    memcpy(&payload[start], &length, sizeof length);
}

template <class Bytes>
void add_bytes(std::string& payload, const Bytes& bytes) {
    add_section(payload, [&] { payload.append(reinterpret_cast<const char*>(bytes.data()), bytes.size()); });
}

std::string_view take_section(std::string_view& payload) {
    uint64_t length = 0;
    const size_t taken = payload.copy(reinterpret_cast<char*>(&length), sizeof length);
    const std::string_view section = payload.substr(taken, length);
    payload.remove_prefix(taken + section.size());
    return section;
}

template <class Bytes>
void take_bytes(std::string_view& payload, Bytes& bytes) {
    const std::string_view section = take_section(payload);
    bytes.resize(section.size());
    section.copy(reinterpret_cast<char*>(bytes.data()), section.size());
}

}  // namespace

SlotState::SlotState(const Contexts& contexts, int slot)
    : contexts_(contexts), slot_(slot), target_(*contexts.target, slot, contexts.whole_window) {
    if (contexts.draft) draft_.emplace(*contexts.draft, slot, contexts.whole_window);
}

llama_pos SlotState::last_position() const {
    return llama_memory_seq_pos_max(llama_get_memory(contexts_.target), slot_);
}

std::string SlotState::cells(const server_tokens& tokens, int first, int end) const {
    const llama_pos from = tokens.pos_next(first), to = tokens.pos_next(end);
    std::string payload;
    size_t found = 0;
    add_section(payload, [&] { found = target_.write_cells(from, to, payload); });
    if (draft_) add_section(payload, [&] { draft_->write_cells(from, to, payload); });
    require(found >= size_t(end - first), "some of its cells have been overwritten");
    return payload;
}

void SlotState::read_cells(std::string_view payload, llama_pos end) {
    target_.read_cells(take_section(payload), end);
    if (draft_) draft_->read_cells(take_section(payload), end);
}

std::string SlotState::head() const {
    std::string payload;
    std::vector<uint8_t> speculation;
    common_speculative_get_state(contexts_.speculation, slot_, speculation);
    add_bytes(payload, speculation);
    add_section(payload, [&] { target_.write_head(payload); });
    if (draft_) add_section(payload, [&] { draft_->write_head(payload); });
    return payload;
}

void SlotState::read_head(std::string_view payload) {
    std::vector<uint8_t> speculation;
    take_bytes(payload, speculation);
    target_.read_head(take_section(payload));
    if (draft_) draft_->read_head(take_section(payload));
    common_speculative_set_state(contexts_.speculation, slot_, speculation);
}

void SlotState::load(const common_prompt_checkpoint& checkpoint) const {
    if (!checkpoint.load_tgt(contexts_.target, slot_, LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY) ||
        !checkpoint.load_dft(contexts_.draft, slot_, LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY))
        throw Error("it does not fit this context");
    common_speculative_set_state(contexts_.speculation, slot_, checkpoint.data_spec);
}

MOE_ASSERT_SIZE(common_prompt_checkpoint, 96,
                "payload_of(), checkpoint_of() and LongBatches must carry all of its data");

std::string payload_of(const common_prompt_checkpoint& checkpoint) {
    std::string payload;
    payload.reserve(checkpoint.size() + 3 * sizeof(uint64_t));
    add_bytes(payload, checkpoint.data_tgt);
    add_bytes(payload, checkpoint.data_dft);
    add_bytes(payload, checkpoint.data_spec);
    return payload;
}

std::shared_ptr<common_prompt_checkpoint> checkpoint_of(const PromptFile& file, std::string_view payload) {
    auto checkpoint = std::make_shared<common_prompt_checkpoint>();
    checkpoint->update_pos(file.first, file.first_position, file.last_position);
    take_bytes(payload, checkpoint->data_tgt);
    take_bytes(payload, checkpoint->data_dft);
    take_bytes(payload, checkpoint->data_spec);
    return checkpoint;
}

Marks marks_of(const server_tokens& tokens) {
    Marks marks;
    while (marks.size() < tokens.size()) {
        if (tokens[marks.size()] != LLAMA_TOKEN_NULL) {
            marks.push_back(tokens[marks.size()]);
            continue;
        }
        const mtmd_input_chunk* image = tokens.find_chunk(marks.size()).get();
        const char* contents = mtmd_input_chunk_get_id(image);
        const size_t length = mtmd_input_chunk_get_n_tokens(image);
        if (!contents || !*contents) break;
        const uint64_t mark = checksum(format("%s %zu", contents, length)) >> 2;
        marks.push_back(mark | 2ull << 62);
        marks.insert(marks.end(), length - 1, mark | 3ull << 62);
    }
    return marks;
}

}  // namespace moe
