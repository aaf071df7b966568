#include "engine/stream/caretaker.h"

#include <numeric>

namespace moe {
namespace {

constexpr int kRefillsAtOnce = 32;  // each pins a slot until it lands
constexpr uint64_t kBusyStepNs = 2 * kMillisecond, kIdleStepNs = 5 * kSecond;
constexpr uint64_t kSaveEveryNs = 60 * kSecond;
constexpr uint64_t kHotSetPatienceNs = 5 * kSecond;

}  // namespace

Caretaker::Caretaker(Environment& environment, const Index& index, bool warm, Cache& cache, Log log)
    : environment_(environment),
      index_(index),
      cache_(cache),
      log_(std::move(log)),
      path_(warm ? hot_set_path(environment, index) : ""),
      saved_at_(environment.now_ns()) {
    try {
        const auto overdue = [](uint64_t waited) { return waited > kHotSetPatienceNs; };
        if (!path_.empty()) to_refill_ = load_hot_set(environment, index, path_, overdue);
    } catch (const Error& error) {
        log_("ignoring the hot set " + path_ + ": " + error.what());
    }
    // A GPU layer that has all its experts needs no hand-over.
    for (int layer = 0; warm && layer < int(index.layers.size()); ++layer) {
        if (!cache.has_room_for_all(layer) || cache.supply().stores()[cache.shape().bank_of_layer[layer]].host)
            continue;
        for (int expert = 0; expert < index.layers[layer].experts; ++expert) to_refill_.push_back({layer, expert, 0});
    }
    std::reverse(to_refill_.begin(), to_refill_.end());
    worker_ = environment.start_worker("moe-care", [this] { return step(); });
    if (cache.supply().has_tier())
        writer_ = environment.start_worker("moe-write-back", [this] { return write_some(); });
}

void Caretaker::allow_reads(uint64_t delay_ns) {
    if (!worker_ || environment_.now_ns() + delay_ns >= reads_from_) return;
    reads_from_ = environment_.now_ns() + delay_ns;
    worker_->wake();
}

void Caretaker::after_batch() {
    changed_ = true;
    allow_reads(0);
}

void Caretaker::stop() {
    worker_.reset();
    writer_.reset();
    save();
}

uint64_t Caretaker::step() {
    const uint64_t now = environment_.now_ns(), pause = minus(reads_from_, now);
    if (now - saved_at_ > kSaveEveryNs) {
        save();
        saved_at_ = now;
    }
    const bool reading = pause == 0 && read_some();
    return prepare_some() ? 0 : reading ? kBusyStepNs : pause ? std::min(pause, kIdleStepNs) : kIdleStepNs;
}

bool Caretaker::prepare_some() {
    const Stores& stores = cache_.supply().stores();
    return std::count_if(stores.begin(), stores.end(),
                         [](const BankStore& s) { return s.host && s.host->prepare_some(); });
}

bool Caretaker::read_some() try {
    while (!to_refill_.empty() && cache_.loading() < kRefillsAtOnce && cache_.refill(to_refill_.back()))
        to_refill_.pop_back();
    return !to_refill_.empty() || cache_.fill_tier();
} catch (const std::exception&) {  // a lost device, which the next batch reports
    return false;
}

uint64_t Caretaker::write_some() try {
    cache_.write_back();
    return Worker::kUntilWoken;
} catch (const std::exception&) {  // the same
    return Worker::kUntilWoken;
}

void Caretaker::save() {
    if (path_.empty() || !changed_.exchange(false)) return;
    HotSet experts = cache_.residents();
    std::stable_sort(experts.begin(), experts.end(),
                     [](const HotExpert& a, const HotExpert& b) { return a.heat > b.heat; });
    experts.insert(experts.end(), to_refill_.rbegin(), to_refill_.rend());  // a short run must not shrink the set
    const std::vector<int>& capacity = cache_.shape().capacity;
    experts.resize(std::min<size_t>(experts.size(), std::accumulate(capacity.begin(), capacity.end(), 0)));
    try {
        environment_.replace(path_, encode_hot_set(index_, experts));
    } catch (const Error& error) {
        log_(std::string("cannot save the hot set: ") + error.what());
        path_.clear();
    }
}

}  // namespace moe
