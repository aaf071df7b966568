#include "engine/predict/prefetcher.h"

namespace moe {
namespace {

constexpr int kLeastDepth = 2;
constexpr float kPrecisionToGoOn = 0.8f;
constexpr float kPrecisionToTrust = 0.97f;  // such a guess gets no second look from a nearer layer
constexpr int kBacklogInLayers = 2;         // with this much queued, the drive has work until the next input comes
constexpr float kLongShot = 0.25f;          // a chance well above that of the expert which it evicts
constexpr float kLeastHeat = 0.15f;
constexpr float kThresholdInRam = 0.5f;  // of the usual one, for a guess that takes no slot and no bus

}  // namespace

Prefetcher::Prefetcher(Environment& environment, const Index& index, const Settings& settings, Cache& cache,
                       Stats& stats, double share_of_cores, Observer observer, Log log)
    : environment_(environment),
      index_(index),
      settings_(settings),
      cache_(cache),
      stats_(stats),
      share_of_cores_(share_of_cores),
      observer_(std::move(observer)),
      log_(std::move(log)),
      predictor_(int(index.layers.size()), settings.recall),
      record_(int(index.layers.size())),
      foreseen_(index.layers.size()),
      worker_(observer_ || settings.prefetch == 0 ? nullptr : environment.start_worker("moe-predict", [this] {
          return step();
      })) {}

bool Prefetcher::wants_input(int layer) const {
    const bool has_use = observer_ || (active() && layer + 1 < int(index_.layers.size()));
    return !broken_ && has_use && predictor_.knows(layer);
}

// A layer that routes by token id needs no guess.
void Prefetcher::begin_decode_batch(const int32_t* tokens, int count) {
    ++batches_;
    stall_before_ = stall_ns();
    copy_wait_before_ = stats_.copy_wait_ns;
    misses_before_ = stats_.misses;
    needed_before_ = stats_.needed_bytes;
    for (int layer = 0; tokens && settings_.prefetch != 0 && layer < int(index_.layers.size()); ++layer) {
        if (predictor_.look_up(layer, tokens, count, looked_up_))
            cache_.prefetch(layer, looked_up_, Cache::Reason::Guess, {cache_.now(), 1 + layer});
    }
}

void Prefetcher::routed(const Visit& visit, const float* input, size_t count, const Impatience& impatient) {
    record_.judge(visit, cache_.now());
    cpu_helped_ |= visit.cpu_helps;
    const bool last = visit.layer + 1 == int(index_.layers.size());
    const bool drive_matters = is_auto() && stats_.needed_bytes > needed_before_;
    if (visit.prompt || broken_ || (count == 0 && !(last && (drive_matters || active())))) return;
    {
        const std::lock_guard lock(mutex_);
        posted_.layer = visit.layer;
        posted_.top_k = visit.top_k;
        posted_.tokens = visit.tokens;
        posted_.cpu_helps = visit.cpu_helps;
        posted_.made = cache_.now();
        posted_.token = visit.tokens == 1 ? batches_ : 0;
        posted_.input.assign(input, input + count);
        is_posted_ = worker_ != nullptr;
    }
    worker_ ? worker_->wake() : work(posted_, impatient);
    if (observer_ && count && !broken_) check(visit, input, int(count) / visit.tokens);
}

// Given a layer's own input, the predictor should name its route.
void Prefetcher::check(const Visit& visit, const float* input, int width) {
    for (int token = 0; token < visit.tokens; ++token) {
        const auto& guesses = predictor_.guess(visit.layer, visit.layer, input + token * width, width, visit.top_k);
        const int32_t* const route = visit.ids + token * visit.top_k;
        for (int rank = 0; rank < std::min<int>(visit.top_k, guesses.size()); ++rank) {
            ++stats_.router_checks;
            stats_.router_errors += !std::count(route, route + visit.top_k, guesses[rank].expert);
        }
    }
}

void Prefetcher::end_decode_batch(uint64_t elapsed_ns) {
    const Cache::Earnings earnings = cache_.earnings();
    ledger_.batch_ns += elapsed_ns;
    // Where the CPU helps, only what a drive has is worth a guess.
    const bool cpu_helped = std::exchange(cpu_helped_, false);
    ledger_.stall_ns += minus(stall_ns() - stall_before_, cpu_helped ? stats_.copy_wait_ns - copy_wait_before_ : 0);
    ledger_.cost_ns = uint64_t(share_of_cores_ * stats_.predict_ns);
    ledger_.missed_bytes += cpu_helped ? stats_.needed_bytes - needed_before_
                                       : (stats_.misses - misses_before_) * index_.layers[0].expert_bytes();
    ledger_.useful_bytes = earnings.useful;
    ledger_.wasted_bytes = earnings.wasted;
    throttle_.after_batch(ledger_);
}

uint64_t Prefetcher::step() {
    std::unique_lock lock(mutex_);
    if (!is_posted_.exchange(false)) return Worker::kUntilWoken;
    std::swap(posted_, taken_);
    lock.unlock();
    work(taken_, [this](uint64_t) { return stopping_.load(); });
    return Worker::kUntilWoken;
}

void Prefetcher::work(const Task& task, const Impatience& impatient) try {
    predictor_.load_tables(impatient);
    if (!task.input.empty()) predictor_.load(task.layer, impatient);
    if (task.layer + 1 == int(index_.layers.size())) return look_past_the_token(task);
    look_ahead(task, impatient);
    if (is_posted_) return;
    const Stopwatch stopwatch(environment_, stats_.predict_ns);
    predictor_.learn(task.layer, task.input.data(), int(task.input.size()), task.token);
} catch (const std::exception& error) {
    if (!broken_.exchange(true) && !stopping_) log_(std::string("prediction is off: ") + error.what());
}

void Prefetcher::look_ahead(const Task& task, const Impatience& impatient) {
    const int depth = !active() ? 0 : is_auto() ? TrackRecord::kMostAhead : settings_.prefetch;
    bool fetch = true;
    for (int ahead = 1, target; (target = task.layer + ahead) < int(index_.layers.size()); ++ahead) {
        const bool observed = observer_ && ahead <= kObservedDepths;
        fetch = fetch && ahead <= depth && pays_to_go_on(ahead);
        if (!fetch && !observed) return;
        const Foreseen& earlier = foreseen_[target];
        const bool trusted = earlier.made + earlier.ahead == task.made + ahead && earlier.ahead > ahead &&
                             record_.precision(earlier.ahead) > kPrecisionToTrust;
        if (!predictor_.knows(target) || (!observed && (trusted || !incomplete(target)))) continue;
        predict(task, ahead, fetch, impatient);
        foreseen_[target] = {task.made, ahead};
        if (is_posted_) return;  // a newer input sees further, and better
    }
}

bool Prefetcher::pays_to_go_on(int ahead) {
    if (!is_auto() || ahead <= kLeastDepth) return true;
    const uint64_t enough = kBacklogInLayers * index_.top_k * index_.layers[0].expert_bytes();
    return record_.precision(ahead - 1) > kPrecisionToGoOn && cache_.supply().backlog(Priority::Guess) < enough;
}

void Prefetcher::predict(const Task& task, int ahead, bool fetch, const Impatience& impatient) {
    const int target = task.layer + ahead, width = int(task.input.size()) / task.tokens;
    predictor_.load(target, impatient);
    const Stopwatch stopwatch(environment_, stats_.predict_ns);
    // A guess from further back gets a second look, with a better input, one layer on.
    const float threshold = std::min(0.9f, throttle_.threshold() + 0.2f * (ahead - 1));
    cache_.survey(target, prospects_);
    wanted_.clear();
    for (int token = 0; token < task.tokens; ++token) {
        const auto& guesses =
            predictor_.guess(task.layer, target, &task.input[token * width], width, task.top_k, task.token);
        if (observer_ && ahead <= kObservedDepths) observer_(target, ahead, token, guesses);
        for (int rank = 0; fetch && rank < int(guesses.size()); ++rank) {
            const auto [expert, margin] = guesses[rank];
            const Cache::Whereabouts where = prospects_[expert].whereabouts;
            const bool chosen = rank < task.top_k, absent = where != Cache::Whereabouts::Slot;
            if (!chosen && !absent) continue;
            const float chance = record_.note(target, {expert, ahead, TrackRecord::bucket_of_margin(margin), chosen,
                                                       absent, task.made, where == Cache::Whereabouts::Ram});
            const float least = task.cpu_helps ? kThresholdInRam * threshold : threshold;
            if (is_auto() && absent ? chance > least : chosen) wanted_.push_back(expert);
        }
    }
    const bool is_last = ahead == 1 || record_.precision(ahead) > kPrecisionToTrust;
    if (!wanted_.empty()) cache_.prefetch(target, wanted_, Cache::Reason::Guess, {task.made, ahead, false, is_last});
}

// While the model's head runs, the drive has nothing to do, and only the policy's forecast to go by.
void Prefetcher::look_past_the_token(const Task& task) {
    const Stopwatch stopwatch(environment_, stats_.predict_ns);
    const Shape& shape = cache_.shape();
    ranked_.clear();
    for (int target = 0; is_auto() && target < task.layer && !is_posted_; ++target) {
        if (!incomplete(target)) continue;
        cache_.survey(target, prospects_);
        for (int expert = 0; expert < index_.layers[target].experts; ++expert) {
            const auto [where, heat] = prospects_[expert];
            if (where != Cache::Whereabouts::Drive || heat < kLeastHeat) continue;
            const float chance =
                record_.note(target, {expert, 0, TrackRecord::bucket_of_heat(heat), false, true, task.made});
            if (chance > kLongShot) ranked_.emplace_back(-chance, shape.key(target, expert));
        }
    }
    std::sort(ranked_.begin(), ranked_.end());
    ranked_.resize(std::min<size_t>(ranked_.size(), index_.top_k));
    for (const auto& [chance, key] : ranked_) {
        wanted_ = {shape.expert_of(key)};
        cache_.prefetch(shape.layer_of(key), wanted_, Cache::Reason::Guess, {task.made, shape.layers(), true});
    }
}

}  // namespace moe
