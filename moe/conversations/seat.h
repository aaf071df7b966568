// The ports to a server. A *seat* is what llama-server calls a slot: it holds one conversation's state, and works on
// one request at a time. Only the server's loop calls these, between batches or while one has stepped aside.
#pragma once

#include <memory>

#include "conversations/store/prompt_file.h"

namespace moe {

struct Lineage;

struct SeatRequest {
    enum class Phase {
        Following,  // it waits for a copy of its parent's prompt
        Starting,   // the seat still holds whatever it held before
        Prompt,
        Generating,
    };

    int id = 0;  // later ones have greater
    int tokens = 0;
    Phase phase = Phase::Starting;
    bool cached = true;      // it may start from what was computed elsewhere, and be stored
    bool may_borrow = true;  // another seat's cells
    bool may_park = true;    // once it has started
    bool child = false;      // its state is a copy of its parent's, and is not stored
    int family = -1;         // the same for all choices of one request, which share the cells of its prompt
    bool too_long = false;   // it is about to be refused
    int drafted = 0;         // the most tokens that a draft adds to a batch
    int guessed = 0;         // by the draft, so far
    int last_image = -1;     // its place in the prompt
    bool plain = true;       // one completion, which needs the context no other way than most do
    bool running = false;    // its batch has stepped aside, so the seat's state is not to be touched
};

// The server's own record of a head, from which it can go back.
struct Checkpoint {
    int tokens = 0;
    std::shared_ptr<const void> data;
};

// A head or a checkpoint, as bytes.
struct StateBytes {
    std::string payload;
    int first_position = 0, last_position = 0;
};

// A seat's state on the drive, for as long as its request waits for room.
class Parked {
public:
    virtual ~Parked() = default;
    // Throws an Error, and may be tried again.
    virtual void restore() = 0;
};

class Seat {
public:
    virtual ~Seat() = default;
    virtual int number() const = 0;

    // Its request.

    virtual std::optional<SeatRequest> request() const = 0;
    virtual Marks asked() const = 0;
    // The first tokens that it has in common with the other's request.
    virtual int asks_like(const Seat& other) const = 0;
    // Not if their adapters or their kinds of work differ.
    virtual bool batches_with(const Seat& other) const = 0;
    // Has the server take a checkpoint there, as at a user's message.
    virtual void mark_parting(int tokens) = 0;
    // A paused request is left out of batches, and keeps its phase.
    virtual void pause(bool paused) = 0;
    virtual void set_running(bool running) = 0;
    virtual void fail(const std::string& cause) = 0;

    // Its state.

    virtual int tokens() const = 0;
    // With those that a restore has filled so far.
    virtual int cells() const = 0;
    virtual Marks marks() const = 0;
    // It answers, and holds no draft that has yet to be verified.
    virtual bool answers_steadily() const = 0;
    // The first tokens that it has in common with its own request.
    virtual int shared() const = 0;
    // The same with the asker's request: 0 if its adapters differ.
    virtual int shared_with(const Seat& asker) const = 0;
    // What the asker's request would reuse of it: 0 if its adapters differ, or it is being worked on.
    virtual int reusable_by(const Seat& asker) const = 0;
    // It goes wherever the server copies the state, and becomes null when the server replaces or shifts that.
    virtual std::shared_ptr<Lineage> lineage() const = 0;
    virtual void set_lineage(std::shared_ptr<Lineage> lineage) = 0;
    virtual void clear() = 0;
    virtual void copy_to(Seat& other) const = 0;
    // Leaves the state in place. Throws an Error, as does the restore. Either way, start_over() still works.
    virtual std::unique_ptr<Parked> park() = 0;
    // Its request computes the state again, as a prompt, and then goes on with its answer.
    virtual void start_over() = 0;

    // Saving. Those that give bytes throw an Error if they cannot.

    // What, besides its tokens, decides the state.
    virtual std::string key() const = 0;
    // Of conversations that it may read but not add to, or empty.
    virtual std::string inherited_key() const = 0;
    virtual std::string write_cells(int first, int end) const = 0;
    virtual StateBytes write_head() const = 0;
    virtual std::vector<Checkpoint> checkpoints() const = 0;
    // Nothing if its batch failed.
    virtual std::optional<StateBytes> write(const Checkpoint& checkpoint) const = 0;

    // Restoring, for its request. Reading throws if the payload does not fit.

    // What it would reuse of that many shared tokens, with this head or checkpoint.
    virtual int reusable_with(int shared, const PromptFile& state) const = 0;
    // Keeps those before `end`.
    virtual void read_cells(std::string_view payload, int end) = 0;
    virtual void read_checkpoint(const PromptFile& file, std::string_view payload, bool go_back_to_it) = 0;
    virtual void read_head(std::string_view payload) = 0;
    // It now holds that many of its request's tokens.
    virtual void finish_restore(int tokens) = 0;
};

// Cells are only ever appended to. A *head* is what each token replaces: sliding windows and recurrent state.
struct StateKind {
    bool divisible = true;  // if not, the cells of all positions come as one piece
    bool has_head = false;
    int reach = 0;  // how far past a prefix a head may lie, and still cover it
};

class Seats {
public:
    virtual ~Seats() = default;

    virtual const std::vector<Seat*>& all() const = 0;
    // 0 if each seat has cells of its own.
    virtual int shared_cells() const = 0;
    virtual StateKind kind() const = 0;
    // Empties the first idle seat that holds anything. False if there is none.
    virtual bool purge_idle() = 0;
    // Offers a request that was turned away from this seat again.
    virtual void offer_again(const Seat& seat) = 0;
    // The same for those that were not due.
    virtual void offer_all_again() = 0;
    // Has the loop run once. Any thread may call it, also while the loop waits for that thread to end.
    virtual void wake() = 0;

    // Whether one long batch reads less than several short ones.
    virtual bool passes_once() const = 0;
    // Whether others can run in the middle of a batch, and how many tokens of a prompt each of those may have.
    virtual bool can_step_aside() const = 0;
    virtual int most_guest_tokens() const = 0;
    // For which batches have waited for experts so far.
    virtual uint64_t waited_ns() const = 0;
};

}  // namespace moe
