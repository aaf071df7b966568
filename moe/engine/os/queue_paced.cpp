#include "engine/os/queue_paced.h"

namespace moe {
namespace {

class PacedQueue final : public ReadQueue {
public:
    PacedQueue(Environment& environment, double gb_per_s, std::unique_ptr<ReadQueue> medium)
        : environment_(environment), pace_(gb_per_s), medium_(std::move(medium)) {}

    void submit(Request* const* requests, size_t count) override {
        const uint64_t now = environment_.now_ns();
        for (size_t i = 0; i < count; ++i) requests[i]->due_ns = pace_.book(now, requests[i]->bytes);
        medium_->submit(requests, count);
    }

    const char* engine() const override { return medium_->engine(); }

private:
    Environment& environment_;
    Pace pace_;
    const std::unique_ptr<ReadQueue> medium_;
};

}  // namespace

std::unique_ptr<ReadQueue> open_paced_queue(Environment& environment, double gb_per_s, ReadQueue::Options options,
                                            ReadQueue::Completion completion) {
    options.completers = options.depth;  // one that sleeps must not hold up another that is due
    const auto when_due = [&environment, completion](Request& request, int64_t result) {
        environment.sleep_until(request.due_ns);
        completion(request, result);
    };
    return std::make_unique<PacedQueue>(environment, gb_per_s, environment.open_queue(options, when_due));
}

}  // namespace moe
