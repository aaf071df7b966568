#include "core/streamer.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace moe {
namespace {

constexpr uint64_t kSecond = 1'000'000'000;
constexpr uint64_t kDeadNs = 60 * kSecond;  // twice the kernel's NVMe timeout

class Stopwatch {
public:
    explicit Stopwatch(Stats::Counter& total) : total_(total) {}
    ~Stopwatch() { total_ += now_ns() - start_; }

private:
    Stats::Counter& total_;
    const uint64_t start_ = now_ns();
};

}  // namespace

Streamer::Streamer(Settings settings, Index index, Layout layout, Stores stores, const DriveFactory& drive, Log log)
    : settings_(std::move(settings)),
      index_(std::move(index)),
      layout_(std::move(layout)),
      log_(std::move(log)),
      stats_(index_.layers.size()),
      cache_(index_, layout_, std::move(stores), settings_, drive, stats_, log_),
      trace_(settings_.trace.empty() ? nullptr : std::make_unique<TraceWriter>(settings_.trace, index_, log_)),
      prefetcher_(index_, settings_, cache_, stats_, trace_.get()),
      stand_ins_(settings_.subst_rule, settings_.subst),
      zeros_(index_.largest_part()),
      impatient_([this](uint64_t waited) {
          return failed_ || waited > kDeadNs || (batch_.cancelled && batch_.cancelled(waited));
      }),
      slot_of_expert_(index_.experts, kNoSlot),
      at_hand_(index_.experts),
      stalled_(index_.layers.size()),
      caretaker_(index_, settings_.warm, cache_, turn_, log_) {}

void Streamer::begin_batch(Batch batch) {
    turn_.lock();
    batch_ = std::move(batch);
    batch_start_ = now_ns();
    visit_.prompt = batch_.tokens > settings_.max_batch;
    failed_ = false;
    for (const auto& shard : index_.shards) {
        if (!shard->unchanged()) fail(shard->describe_change());
    }
    if (trace_) trace_->begin_batch(batch_.tokens, visit_.prompt);
    prefetcher_.begin_batch();
}

std::string Streamer::end_batch() {
    const std::lock_guard turn(turn_, std::adopt_lock);
    const bool counted = !failed_ && !batch_.dry;
    lease_ = &no_lease_;
    looked_ahead_ = true;
    cache_.release();
    if (trace_) trace_->end_batch(counted);
    if (counted) {
        const uint64_t elapsed = now_ns() - batch_start_;
        stats_.batch_ns += elapsed;
        (visit_.prompt ? stats_.prompt_tokens : stats_.decode_tokens) += batch_.tokens;
        if (!visit_.prompt) prefetcher_.end_decode_batch(elapsed);
        caretaker_.after_batch();
    }
    return std::exchange(error_, "");
}

void Streamer::fail(const std::string& message) {
    const std::lock_guard lock(error_mutex_);
    if (!failed_.exchange(true)) error_ = message;
}

void Streamer::route(int layer, const void* ids, size_t stride, int top_k, int tokens, Input input) {
    const Stopwatch stopwatch(stats_.remap_ns);
    ids_.resize(size_t(top_k) * tokens);
    for (int token = 0; token < tokens; ++token) {
        memcpy(&ids_[token * top_k], static_cast<const char*>(ids) + token * stride, top_k * sizeof(int32_t));
    }
    for (int32_t id : ids_) {
        if (id < -1 || id >= index_.layers[layer].experts)
            fail(format("layer %d was routed to expert %d, which it lacks", layer, id));
    }
    take_route(layer, top_k, tokens, input);
}

void Streamer::choose(int layer, StandIns::Scores scores, int top_k, int tokens, Input input, int32_t* chosen) {
    const Stopwatch stopwatch(stats_.remap_ns);
    const int experts = index_.layers[layer].experts;
    for (int expert = 0; expert < experts; ++expert) {
        at_hand_[expert] = batch_.dry || cache_.holds(layer, expert);
    }
    ids_.resize(size_t(top_k) * tokens);
    for (int token = 0; token < tokens; ++token, scores.selection += experts, scores.probability += experts) {
        stats_.substituted += stand_ins_.choose(scores, experts, top_k, at_hand_.data(), &ids_[token * top_k]);
    }
    std::copy(ids_.begin(), ids_.end(), chosen);
    take_route(layer, top_k, tokens, input);
}

void Streamer::take_route(int layer, int top_k, int tokens, Input input) {
    visit_ = {layer, ids_.data(), top_k, tokens, visit_.prompt};
    lease_ = &no_lease_;
    passes_ = 1;
    looked_ahead_ = failed_ || batch_.dry;
    if (looked_ahead_) return;

    ++stats_.handovers;
    if (trace_) trace_->routed(visit_);
    prefetcher_.judge(visit_);
    passes_ = cache_.route(visit_);
    input_.assign(input.values, input.values + (input.values ? input.count : 0));
    stalled_[layer] = false;
}

void Streamer::look_ahead() {
    if (std::exchange(looked_ahead_, true) || failed_) return;
    const Stopwatch stopwatch(stats_.remap_ns);
    cache_.directory().policy().catch_up();
    try {
        if (passes_ == 1) prefetcher_.look_ahead(visit_, input_);
    } catch (const std::exception& error) {  // reading a router
        fail(error.what());
    }
}

const int32_t* Streamer::pin(int pass, int part) {
    lease_ = &no_lease_;
    try {
        const Stopwatch stopwatch(stats_.remap_ns);
        if (!failed_ && !batch_.dry) lease_ = &cache_.acquire(pass, part, impatient_);
    } catch (const std::exception& error) {
        fail(error.what());
    }
    if (!settings_.overlap) wait_for_parts(part, int(index_.layers[visit_.layer].parts.size()));
    if (lease_ == &no_lease_) std::fill(ids_.begin(), ids_.end(), -1);
    return ids_.data();
}

// Bytes that are not the expert's could make NaNs, which would outlive the failed batch in the KV cache.
const uint8_t* Streamer::wait(int position, int part) {
    const Slot slot = lease_->slots[position];
    // Threads wait together, so one of them keeps the time.
    const bool timed = !cache_.arrived(slot, part) && !timing_wait_.exchange(true);
    const uint64_t start = timed ? now_ns() : 0;
    const uint8_t* data = zeros_.data();
    try {
        if (!failed_) data = cache_.wait(slot, part, impatient_);
    } catch (const Error& error) {
        fail(error.what());
    }
    if (timed) {
        stats_.wait_ns += now_ns() - start;
        stalled_[visit_.layer] = true;
        timing_wait_ = false;
    }
    return data;
}

void Streamer::wait_for_parts(int part, int parts) {
    for (int each = passes_ == 1 ? 0 : part; each < (passes_ == 1 ? parts : part + 1); ++each) {
        for (size_t position = 0; position < lease_->slots.size(); ++position) wait(int(position), each);
    }
}

void Streamer::remap(int pass, int part, int parts, int32_t* slots) {
    pin(pass, part);
    const auto arrived = [&](Slot slot) { return cache_.arrived(slot, part); };
    if (!std::all_of(lease_->slots.begin(), lease_->slots.end(), arrived)) look_ahead();  // free while we wait
    wait_for_parts(part, parts);

    const Stopwatch stopwatch(stats_.remap_ns);
    if (lease_ != &no_lease_) cache_.flush();
    const int first_slot = layout_.bank(visit_.layer).first_slot;
    for (size_t i = 0; i < lease_->experts.size() && !failed_; ++i)
        slot_of_expert_[lease_->experts[i]] = lease_->slots[i] - first_slot;
    for (int32_t id : ids_) *slots++ = id < 0 ? kNoSlot : slot_of_expert_[id];
    for (int32_t expert : lease_->experts) slot_of_expert_[expert] = kNoSlot;
}

void Streamer::describe_router(int layer, Predictor::Source source) {
    const std::lock_guard turn(turn_);
    prefetcher_.predictor().describe(layer, std::move(source));
}

// The pause lets whoever polls for health see it before the drive gets busy.
void Streamer::ready() {
    caretaker_.allow_refill(kSecond);
}

bool Streamer::stop() {
    caretaker_.stop();
    return cache_.reader().stop(kSecond);
}

Report Streamer::report() const {
    return describe(index_, layout_, settings_, cache_.engine(), stats_);
}

Report describe(const Index& index, const Layout& layout, const Settings& settings, const char* engine,
                const Stats& stats) {
    Report report;
    report.engine = engine;
    report.policy = settings.policy;
    report.slots = layout.slots();
    report.slot_bytes = layout.bytes();
    report.direct_io =
        std::all_of(index.shards.begin(), index.shards.end(), [](const auto& shard) { return shard->direct(); });
    report.experts_per_layer = index.experts;
    for (const Layer& layer : index.layers) report.blocks.push_back(layer.block);
    report.count(stats);
    return report;
}

}  // namespace moe
