// The one model of speed, which ranks loads and which `pymoe plan` prints. docs/dev/measurements.md has its fit.
#pragma once

#include <functional>
#include <vector>

namespace moe {

// The micro-batches' worth of a GPU's slots by way of which a pass carries to RAM what they cannot keep: two each way.
constexpr int kTrays = 4;

// What a load asks of a machine, whatever its routes and its drive. Times are in seconds.
struct Demand {
    // The experts of one pool.
    struct Part {
        double bytes = 0;
        double in_slots = 1, at_hand = 1;  // shares of them. The second counts the RAM tier too
        double drive_rate = 0;             // of another machine's own drive, or 0
        double upload_rate = 0;            // into a GPU's slots, or 0 for the CPU's
        double cpu_rate = 0;               // at which the CPU computes a decoded token's for that GPU, or 0
        double for_cpu = 0;                // the share of them whose types it can compute
        double batch_rate = 0;             // at which a micro-batch gets through those that it uses. 0: at once
        bool overlaps = true;              // a layer's reads, with its own compute
        double stage_room = 1;             // the share of a layer's experts that the slots hold beside the next layer's
        double reread = 0;                 // the share of them that a pass reads for every micro-batch all the same
    };

    std::vector<Part> parts;
    double active = 0;  // the share of the experts that a token uses
    double context = 0, micro_batch = 1, pass_tokens = 1;
    double token_s = 0, token_context_s = 0;    // to decode one; and more for each token before it
    double experts_s = 0;                       // the part of token_s that goes by the experts' bytes
    double prompt_s = 0, prompt_context_s = 0;  // likewise in a prompt
    double micro_batch_s = 0;
    // What a pass has live: the seconds in which a token's goes one way over the bus at all the cuts, and the tokens
    // whose stays on the GPU.
    double carried_s = 0, shelved_tokens = 0;
};

// How a model routes.
struct Habits {
    std::function<double(double share)> missed;  // of a decoded token's experts, if that share is at hand
    std::function<double(double tokens)> used;   // the share of the experts that so many use

    // Of the recorded models: the usual, the best and the worst.
    enum class Like { Usual, Best, Worst };
    static Habits of(Like like, double active);
    // `spread` is the picks for each expert at which half of them have been used.
    static double used_share(double picks, double spread);
    static double spread_of(double picks, double used);
};

// The cells that the conversation below has in use, in a context of that many.
double conversation_tokens(double context);

// A coding agent's conversation, from a cold start: the benchmark's, or as much of its prompt as the context holds.
struct Speed {
    double prompt_tokens, prompt_s, turn_s, token_s, conversation_s;
    // With an MTP head as good as most: the best number of tokens to draft, and the answers' speed over that without.
    int drafted = 0;
    double draft_gain = 0;
};

Speed estimate_speed(const Demand& demand, double drive_rate, const Habits& habits);

}  // namespace moe
