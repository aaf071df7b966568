// A seat of a toy model, in which each cell is a hash of all the tokens up to its own. So any cell, head or checkpoint
// that comes from the wrong place changes the answer.
#pragma once

#include <cstring>

#include "conversations/store/lineage.h"

namespace moe::test {

using Tokens = Marks;

inline uint64_t mix(uint64_t before, uint64_t token) {
    return (before ^ token) * 0x9E3779B97F4A7C15 + (before >> 29) + 1;
}

inline int common(const Tokens& a, const Tokens& b) {
    return int(std::mismatch(a.begin(), a.end(), b.begin(), b.end()).first - a.begin());
}

struct Ask {
    Tokens prompt;
    int generate = 4;
    bool cached = true;
    int user_at = 0;      // where a user's message starts
    bool shifts = false;  // it reuses cells past the first token that differs, as --cache-reuse does
    int kind = 0;         // of work. A batch holds only one

    // What became of it.
    int id = 0, reused = -1, guessed = 0;
    Tokens answer = {};
    std::vector<uint64_t> times_ns = {};  // of its sending, and of each token
    std::string error = "";
    bool done = false;
};

struct ToyState {
    struct Saved {
        int tokens;
        uint64_t head;
    };

    Tokens tokens;
    std::vector<uint64_t> cells;
    uint64_t head = 0;
    std::vector<std::shared_ptr<const Saved>> checkpoints;
    std::shared_ptr<Lineage> lineage;

    void append(uint64_t token, bool has_head) {
        tokens.push_back(token);
        cells.push_back(mix(cells.empty() ? 0 : cells.back(), token));
        if (has_head) head = mix(head, ~token);
    }
    uint64_t next_token() const {
        uint64_t all = head;
        for (const uint64_t cell : cells) all = mix(all, cell);
        return all >> 44;
    }
};

class FakeSeat final : public Seat {
public:
    static constexpr size_t kBytesPerToken = 64;

    struct World {
        StateKind kind;
        std::function<int()> free_cells;
        std::function<void(FakeSeat&)> release;
        std::function<bool()> parking_fails = [] { return false; };
        std::string key = "toy", inherited_key = "";
        int drafted = 0;
    };

    FakeSeat(int number, const World& world) : number_(number), world_(world) {}

    ToyState state;
    std::shared_ptr<Ask> ask;
    Tokens prompt;  // the ask's, and its answer so far while that is computed again
    int parting = 0;
    SeatRequest::Phase phase = SeatRequest::Phase::Starting;
    bool paused = false, running = false;

    // With a head, the newest state that lies within the prompt.
    const ToyState::Saved* checkpoint_for(const Tokens& wanted) const {
        const int most = std::min<int>(common(state.tokens, wanted), wanted.size() - 1);
        const auto found = std::find_if(state.checkpoints.rbegin(), state.checkpoints.rend(),
                                        [&](auto& each) { return each->tokens <= most; });
        return found == state.checkpoints.rend() ? nullptr : found->get();
    }
    int reusable(const Tokens& wanted) const {
        const int shared = common(state.tokens, wanted);
        if (!world_.kind.has_head || (shared == tokens() && shared < int(wanted.size()))) return shared;
        return checkpoint_for(wanted) ? checkpoint_for(wanted)->tokens : 0;
    }

    int number() const override { return number_; }
    std::optional<SeatRequest> request() const override {
        if (!ask) return {};
        SeatRequest request{ask->id, int(prompt.size()), phase, ask->cached, !ask->shifts};
        request.drafted = world_.drafted;
        request.guessed = ask->guessed;
        request.plain = !ask->shifts;
        request.may_park = !running;
        request.running = running;
        return request;
    }
    Marks asked() const override { return prompt; }
    int asks_like(const Seat& other) const override { return common(prompt, of(other).prompt); }
    bool batches_with(const Seat& other) const override { return ask->kind == of(other).ask->kind; }
    void mark_parting(int tokens) override { parting = tokens; }
    void pause(bool now) override { paused = now; }
    void set_running(bool now) override { running = now; }
    void fail(const std::string& cause) override {
        ask->error = cause;
        world_.release(*this);
    }

    int tokens() const override { return int(state.tokens.size()); }
    int cells() const override { return int(state.cells.size()); }
    Marks marks() const override { return state.tokens; }
    bool answers_steadily() const override { return true; }
    int shared() const override { return common(state.tokens, prompt); }
    int shared_with(const Seat& asker) const override { return common(state.tokens, of(asker).prompt); }
    int reusable_by(const Seat& asker) const override {
        const bool settled = &asker == this || !ask || (phase == SeatRequest::Phase::Generating && ask->cached);
        return settled ? reusable(of(asker).prompt) : 0;
    }
    std::shared_ptr<Lineage> lineage() const override { return state.lineage; }
    void set_lineage(std::shared_ptr<Lineage> lineage) override { state.lineage = std::move(lineage); }
    void clear() override { at_rest(), state = {}; }
    void copy_to(Seat& other) const override { at_rest(), static_cast<FakeSeat&>(other).state = state; }

    std::unique_ptr<Parked> park() override {
        struct Copy final : Parked {
            explicit Copy(FakeSeat& of) : seat(of), state(of.state) {}
            void restore() override {
                require(!seat.world_.parking_fails(), "cannot read it back");
                require(int(state.cells.size()) <= seat.world_.free_cells(), "the context has no room for it");
                seat.state = state;
            }
            FakeSeat& seat;
            const ToyState state;
        };
        at_rest();
        require(!world_.parking_fails(), "the disk is full");
        return std::make_unique<Copy>(*this);
    }

    void start_over() override {
        clear();
        prompt = ask->prompt;
        prompt.insert(prompt.end(), ask->answer.begin(), ask->answer.end());
        phase = SeatRequest::Phase::Prompt;
    }

    std::string key() const override { return world_.key; }
    std::string inherited_key() const override { return world_.inherited_key; }
    std::string write_cells(int first, int end) const override {
        at_rest();
        std::string payload((end - first) * kBytesPerToken, 0);
        for (int i = first; i < end; ++i) {
            const uint64_t record[] = {uint64_t(i), state.cells.at(i)};
            memcpy(&payload[(i - first) * kBytesPerToken], record, sizeof record);
        }
        return payload;
    }
    StateBytes write_head() const override { return at_rest(), bytes_of({tokens(), state.head}); }
    std::vector<Checkpoint> checkpoints() const override {
        std::vector<Checkpoint> all;
        for (const auto& each : state.checkpoints) all.push_back({each->tokens, each});
        return all;
    }
    std::optional<StateBytes> write(const Checkpoint& checkpoint) const override {
        return bytes_of(*static_cast<const ToyState::Saved*>(checkpoint.data.get()));
    }

    int reusable_with(int shared, const PromptFile& file) const override {
        return file.first <= shared && file.first < int(prompt.size()) ? file.first : 0;
    }
    void read_cells(std::string_view payload, int end) override {
        require(int(payload.size() / kBytesPerToken) <= world_.free_cells(), "the context has no room for it");
        for (; cells() < end; payload.remove_prefix(kBytesPerToken)) {
            uint64_t record[2];
            require(payload.size() >= kBytesPerToken, "it is shorter than this model's state");
            memcpy(record, payload.data(), sizeof record);
            require(record[0] == state.cells.size(), "it has another shape than this model's state");
            state.cells.push_back(record[1]);
        }
    }
    void read_checkpoint(const PromptFile& file, std::string_view payload, bool go_back_to_it) override {
        state.checkpoints.push_back(std::make_shared<ToyState::Saved>(saved_in(payload, file.first)));
        if (go_back_to_it) read_head(payload);
    }
    void read_head(std::string_view payload) override { state.head = saved_in(payload, cells()).head; }
    void finish_restore(int restored) override { state.tokens.assign(prompt.begin(), prompt.begin() + restored); }

private:
    static constexpr size_t kHeadBytes = 2048;

    // Not an Error, which the caller would take for a full disk.
    void at_rest() const {
        if (running) throw std::logic_error("a seat is touched in the middle of its batch");
    }
    static const FakeSeat& of(const Seat& seat) { return static_cast<const FakeSeat&>(seat); }
    static StateBytes bytes_of(ToyState::Saved saved) {
        const uint64_t record[] = {uint64_t(saved.tokens), saved.head};
        std::string payload(kHeadBytes, 0);
        memcpy(payload.data(), record, sizeof record);
        return {payload, saved.tokens - 1, saved.tokens - 1};
    }
    static ToyState::Saved saved_in(std::string_view payload, int tokens) {
        uint64_t record[2] = {};
        payload.copy(reinterpret_cast<char*>(record), sizeof record);
        require(payload.size() == kHeadBytes && record[0] == uint64_t(tokens), "it does not fit this context");
        return {tokens, record[1]};
    }

    const int number_;
    const World& world_;
};

}  // namespace moe::test
