// The default policy: evict the expert with the longest expected wait for its next use.
//
// An expert's rate of use is the sum of three estimates: what followed similar tokens, a slow average
// of that and of its own uses, and one over the tokens since its last use. Layers come round in
// order, so the wait also counts the distance to the expert's layer.
#include <algorithm>
#include <cmath>

#include "engine/base/numbers.h"
#include "engine/cache/policy/lookalikes.h"

namespace moe {
namespace {

constexpr float kSlowFading = 0.917f;  // a half-life of 8 tokens
constexpr float kSlowGuessWeight = 0.1f * (1 - kSlowFading);
constexpr float kSlowUseWeight = 0.15f * (1 - kSlowFading);
constexpr float kRecencyWeight = 0.2f;
constexpr float kLapWeight = 3;
// A prompt is about to need most experts of the layers ahead of it, whatever their rate.
constexpr float kPromptProtection = 8;
constexpr float kNeverUsed = 1e6f;

class Forecast final : public Policy {
public:
    explicit Forecast(const Shape& shape)
        : shape_(shape),
          lookalikes_(shape),
          chances_(shape.experts),
          slow_(shape.keys()),
          age_(shape.keys(), kNeverUsed),
          wait_(shape.keys(), kNeverUsed / kRecencyWeight),
          resident_(shape.keys()),
          queues_(shape.layers()),
          last_laps_(shape.layers()),
          layers_of_bank_(shape.capacity.size()) {
        for (int layer = 0; layer < shape.layers(); ++layer) {
            layers_of_bank_[shape.bank_of_layer[layer]].push_back(layer);
            queues_[layer].keys.reserve(shape.experts);
        }
        for (size_t bank = 0; bank < shape.capacity.size(); ++bank) {
            can_evict_ |= shape.capacity[bank] < int(layers_of_bank_[bank].size()) * shape.experts;
        }
    }

    void visit(const Visit& visit) override {
        catch_up();
        laps_ += !visit.prompt && visit.layer < layer_;
        layer_ = visit.layer;
        last_laps_[layer_] = laps_;
        prompt_ = visit.prompt && visit.tokens > 1;
        ++visits_;
        if (can_evict_) lookalikes_.record(visit);

        const Key first = shape_.key(layer_, 0);
        const float fading = std::pow(kSlowFading, float(visit.tokens));
        for (Key key = first; key < first + shape_.experts; ++key) {
            slow_[key] = slow_[key] * fading + 1e-20f;  // not down to denormals
            age_[key] += visit.tokens;
        }
        float weight = kSlowUseWeight;
        for (int back = 0; back < visit.tokens; ++back, weight = weight * kSlowFading + 1e-20f) {
            const int32_t* ids = visit.ids + (visit.tokens - 1 - back) * visit.top_k;
            for (int rank = 0; rank < visit.top_k; ++rank) {
                if (ids[rank] < 0) continue;
                slow_[first + ids[rank]] += weight;
                age_[first + ids[rank]] = std::min(age_[first + ids[rank]], back + 1.f);
            }
        }
        behind_ = !visit.pass || visit.pass->later == 0;
    }

    void catch_up() override {
        if (!behind_) return;
        behind_ = false;
        if (can_evict_) lookalikes_.guess(chances_.data());
        const Key first = shape_.key(layer_, 0);
        for (int expert = 0; expert < shape_.experts; ++expert) {
            const Key key = first + expert;
            slow_[key] += kSlowGuessWeight * chances_[expert];
            wait_[key] = 1 / (chances_[expert] + slow_[key] + kRecencyWeight / age_[key]);
        }
        queues_[layer_].valid_until = 0;
    }

    void use(Key) override {}
    void admit(Key key) override { set_resident(key, true); }
    void remove(Key key) override {
        set_resident(key, false);
        queues_[shape_.layer_of(key)].valid_until = 0;
    }

    Key evict(Key incoming, const Pins& pins) override {
        catch_up();
        const std::vector<int>& layers = layers_of_bank_[shape_.bank_of(incoming)];
        int layer = longest_waiting(layers, pins);
        if (layer < 0) {  // the only unpinned experts were pinned earlier in this visit
            for (int each : layers) queues_[each].valid_until = 0;
            layer = longest_waiting(layers, pins);
        }
        if (layer < 0) return kNoKey;
        const Key victim = pop(queues_[layer]);
        resident_[victim] = false;
        return victim;
    }

    bool would_outlive(Key key, float times, const Pins& pins) override {
        catch_up();
        const int layer = longest_waiting(layers_of_bank_[shape_.bank_of(key)], pins);
        return layer >= 0 && times * wait_of(key) < wait_of(candidate(layer, pins));
    }

    float heat(Key key) const override { return 1 / wait_[key]; }

    void restore_heat(Key key, float heat) override {
        if (age_[key] < kNeverUsed) return;
        age_[key] = kRecencyWeight / std::clamp(heat / 4, 1e-6f, kRecencyWeight);  // the past counts for less
        wait_[key] = age_[key] / kRecencyWeight;
    }

private:
    // A layer's residents, as a heap by wait. One that lacks some of them is rebuilt at the next visit.
    struct Queue {
        std::vector<Key> keys;
        uint64_t valid_until = 0;
    };

    auto by_wait() const {
        return [this](Key a, Key b) { return wait_[a] < wait_[b]; };
    }

    void expire_soon(Queue& queue) const { queue.valid_until = std::min(queue.valid_until, visits_ + 1); }

    void set_resident(Key key, bool resident) {
        resident_[key] = resident;
        expire_soon(queues_[shape_.layer_of(key)]);
    }

    Key pop(Queue& queue) {
        std::pop_heap(queue.keys.begin(), queue.keys.end(), by_wait());
        const Key key = queue.keys.back();
        queue.keys.pop_back();
        return key;
    }

    Key candidate(int layer, const Pins& pins) {
        Queue& queue = queues_[layer];
        if (visits_ >= queue.valid_until) {
            queue.keys.clear();
            for (Key key = shape_.key(layer, 0); key < shape_.key(layer + 1, 0); ++key) {
                if (resident_[key]) queue.keys.push_back(key);
            }
            std::make_heap(queue.keys.begin(), queue.keys.end(), by_wait());
            queue.valid_until = UINT64_MAX;
        }
        for (; !queue.keys.empty() && pins[queue.keys[0]]; pop(queue)) expire_soon(queue);
        return queue.keys.empty() ? kNoKey : queue.keys[0];
    }

    float wait_of(Key key) const {
        const int layer = shape_.layer_of(key);
        const bool ahead = layer > layer_;
        // A layer's estimates age only when it runs, which an MTP head does only while it drafts.
        const float left_out = float(minus(laps_, last_laps_[layer] + 1)) / kRecencyWeight;
        return left_out + wait_[key] / (prompt_ && ahead ? kPromptProtection : 1) +
               kLapWeight / shape_.layers() * (layer - layer_ + (ahead ? 0 : shape_.layers()));
    }

    int longest_waiting(const std::vector<int>& layers, const Pins& pins) {
        int best = -1;
        float longest = -1;
        for (int layer : layers) {
            const Key key = candidate(layer, pins);
            if (key == kNoKey) continue;
            const float wait = wait_of(key);
            if (wait <= longest) continue;
            longest = wait;
            best = layer;
        }
        return best;
    }

    const Shape shape_;
    Lookalikes lookalikes_;
    std::vector<float> chances_;
    std::vector<float> slow_, age_, wait_;  // by key
    std::vector<uint8_t> resident_;
    std::vector<Queue> queues_;
    std::vector<uint64_t> last_laps_;  // by layer: the lap of its last visit
    std::vector<std::vector<int>> layers_of_bank_;
    uint64_t visits_ = 0, laps_ = 0;
    int layer_ = 0;
    bool can_evict_ = false, prompt_ = false, behind_ = false;
};

}  // namespace

std::unique_ptr<Policy> make_forecast(const Shape& shape) {
    return std::make_unique<Forecast>(shape);
}

}  // namespace moe
