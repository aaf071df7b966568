// Threads that compute a matmul's experts on the CPU, a tile of rows at a time. The batch's thread is one of them.
#pragma once

#include <atomic>

#include "engine/os/environment.h"

namespace moe {

class Crew {
public:
    // Takes `rows` rows of the weights of the `position`th expert, from `first_row`, which lies at `weights`.
    struct Task {
        void (*run)(void* context, int32_t position, int32_t part, const void* weights, int32_t first_row,
                    int32_t rows);
        void* context;
    };
    // One expert's part.
    struct Piece {
        int32_t position, part;
        const uint8_t* weights;
        int32_t rows;
        uint64_t row_bytes;
    };
    // What was done, and in how much time in which there was any to do.
    struct Effort {
        uint64_t bytes = 0, ns = 0;
    };

    Crew(Environment& environment, size_t most_pieces, int threads);
    ~Crew();

    // These are for one thread. Work starts at add(), and the memory that it names is in use until finish().
    void begin(Task task, uint64_t piece_bytes);
    void add(const Piece& piece);
    // Works until every tile has been taken.
    void help();
    Effort finish();

private:
    uint64_t step();
    bool has_work() const { return taken_ < added_; }
    void close_span();

    Environment& environment_;
    const std::unique_ptr<Signal> work_, done_;

    // A thread reads these only after it has taken a tile, so they may change whenever all are finished.
    Task task_ = {};
    std::vector<Piece> pieces_;
    uint64_t first_tile_ = 0, tiles_of_piece_ = 1;

    // Tiles since the start.
    alignas(64) std::atomic<uint64_t> added_{0};
    std::atomic<uint64_t> taken_{0};
    alignas(64) std::atomic<uint64_t> finished_{0};
    std::atomic<uint64_t> finished_at_{0};
    alignas(64) std::atomic<bool> stopping_{false};

    Effort effort_;
    std::optional<uint64_t> busy_since_;
    std::vector<std::unique_ptr<Worker>> workers_;
};

}  // namespace moe
