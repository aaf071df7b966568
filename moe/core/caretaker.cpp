#include "core/caretaker.h"

#include <algorithm>

namespace moe {
namespace {

using namespace std::chrono_literals;

constexpr int kRefillsAtOnce = 32;  // each pins a slot until it lands
constexpr uint64_t kSaveEveryNs = 60'000'000'000;

}  // namespace

Caretaker::Caretaker(const Index& index, bool warm, Cache& cache, std::mutex& turn, Log log)
    : index_(index), cache_(cache), turn_(turn), log_(std::move(log)), path_(warm ? hot_set_path(index) : "") {
    try {
        if (!path_.empty()) to_refill_ = load_hot_set(index, path_);
    } catch (const Error& error) {
        log_("ignoring the hot set " + path_ + ": " + error.what());
    }
    std::reverse(to_refill_.begin(), to_refill_.end());
    refilling_ = !to_refill_.empty();
    thread_ = std::thread([this] { run(); });
}

void Caretaker::allow_refill(uint64_t delay_ns) {
    refill_from_ = std::min<uint64_t>(refill_from_, now_ns() + delay_ns);
}

void Caretaker::after_batch() {
    changed_ = true;
    refill_from_ = 0;
    if (refilling_) refilling_ = refill_some();  // a busy server leaves the thread no turn
}

void Caretaker::stop() {
    if (!thread_.joinable()) return;
    {
        const std::lock_guard lock(mutex_);
        stopping_ = true;
    }
    wake_.notify_all();
    thread_.join();
    save();
}

void Caretaker::run() {
    bool preparing = true;
    uint64_t saved_at = now_ns();
    for (std::unique_lock lock(mutex_); !wake_.wait_for(lock,
                                                        preparing    ? 0ms
                                                        : refilling_ ? 2ms
                                                                     : 5000ms,
                                                        [&] { return stopping_; });) {
        lock.unlock();
        if (preparing)
            preparing = std::count_if(cache_.stores().begin(), cache_.stores().end(),
                                      [](auto& store) { return store->prepare_some(); });
        if (refilling_ && now_ns() >= refill_from_) {
            if (const std::unique_lock turn(turn_, std::try_to_lock); turn) refilling_ = refill_some();
        }
        if (now_ns() - saved_at > kSaveEveryNs) {
            save();
            saved_at = now_ns();
        }
        lock.lock();
    }
}

bool Caretaker::refill_some() {
    cache_.release();
    for (; !to_refill_.empty() && cache_.loading() < kRefillsAtOnce; to_refill_.pop_back()) {
        const HotExpert& hot = to_refill_.back();
        cache_.directory().policy().restore_heat(cache_.directory().shape().key(hot.layer, hot.expert), hot.heat);
        cache_.prefetch(hot.layer, &hot.expert, 1, Cache::Reason::Refill);
    }
    return !to_refill_.empty();
}

void Caretaker::save() {
    if (path_.empty() || !changed_) return;
    HotSet experts;
    std::unique_lock turn(turn_, std::defer_lock);
    for (int attempt = 0; attempt < 1000 && !turn.try_lock(); ++attempt) std::this_thread::sleep_for(200us);
    if (!turn) return;
    changed_ = false;
    const Directory& directory = cache_.directory();
    for (Slot slot = 0; slot < directory.slots(); ++slot) {
        const Key key = directory.key_in(slot);
        if (key != kNoKey)
            experts.push_back(
                {directory.shape().layer_of(key), directory.shape().expert_of(key), directory.policy().heat(key)});
    }
    const HotSet waiting = to_refill_;
    turn.unlock();

    std::stable_sort(experts.begin(), experts.end(),
                     [](const HotExpert& a, const HotExpert& b) { return a.heat > b.heat; });
    experts.insert(experts.end(), waiting.rbegin(), waiting.rend());  // a short run must not shrink the set
    experts.resize(std::min<size_t>(experts.size(), directory.slots()));
    try {
        save_hot_set(index_, path_, experts);
    } catch (const Error& error) {
        log_(error.what());
        path_.clear();
    }
}

}  // namespace moe
