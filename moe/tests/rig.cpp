#include "tests/rig.h"

#include <numeric>
#include <set>

#include "engine/io/mirrors.h"

namespace moe::test {
namespace {

constexpr int kRewrittenPart = 2;  // host slots add 1 to its first byte, so a rewrite done twice or never shows

Placement placement_of(Slots slots, double idle_share, uint64_t binding_bytes) {
    Placement placement{0, slots == Slots::Host};
    placement.idle_share = idle_share;
    if (slots != Slots::Host) placement.max_tensor_bytes = binding_bytes;
    return placement;
}

}  // namespace

Rig::Rig(Environment& environment, const ToyModel& toy, Index installed, const Settings& settings, Slots slots,
         std::vector<Mirror> mirrors, double idle_share, uint64_t binding_bytes)
    : model(toy),
      index(std::move(installed)),
      layout(lay_out(index, std::vector(index.layers.size(), placement_of(slots, idle_share, binding_bytes)),
                     *settings.slots, settings.per_layer)) {
    const Log log = [this](const std::string& line) {
        const std::lock_guard lock(log_mutex_);
        lines_.push_back(line);
    };
    wire->environment = &environment;
    Stores stores = make_host_stores(index, layout, UINT64_MAX, false, log);
    for (size_t i = 0; i < stores.size(); ++i) {
        if (slots != Slots::Host) {
            const Bank& bank = layout.banks[i];
            gpus.push_back(
                std::make_shared<FakeGpu>(index.layers[bank.layers[0]], bank.sure_slots(), wire, bank.binding_slots));
            stores[i] = {nullptr, gpus.back(), gpus.back(), idle_share == 0, slots == Slots::DuplexGpu};
        } else {
            stores[i].host->on_arrival(kRewrittenPart, [this](uint8_t* data) { ++*data, ++rewrites; });
        }
    }
    for (Mirror& named : open_mirrors(environment, index, {}, settings, log)) mirrors.push_back(std::move(named));
    streamer =
        std::make_unique<Streamer>(environment, settings, index, layout, std::move(stores), std::move(mirrors), log);
}

void Rig::describe_routers() {
    std::vector<float> identity(index.experts * index.experts);
    for (int i = 0; i < index.experts; ++i) identity[i * index.experts + i] = 1;
    Router router;
    router.weights = Matrix(identity, index.experts);
    for (int layer = 0; layer < int(index.layers.size()); ++layer)
        streamer->predictor().describe_router(layer, [router](const Impatience&) { return router; });
}

bool Rig::matches(int layer, int expert, int part, const uint8_t* data) const {
    const Part& p = index.layers[layer].parts[part];
    const uint8_t* own = model.bytes(p, expert);
    return *data == uint8_t(*own + (gpus.empty() && part == kRewrittenPart)) &&
           memcmp(data + 1, own + 1, p.bytes - 1) == 0;
}

int Rig::run_layer(int layer, const std::vector<int32_t>& ids, const std::vector<float>& input) {
    const int top_k = index.top_k, tokens = int(ids.size()) / top_k;
    compute();
    const int home = gpus.empty() ? -1 : streamer->skip_route(layer, top_k);
    const int each = layout.bank(layer).binding_slots;
    if ((was_at_home_ = home >= 0)) REQUIRE(home / each == (home + index.experts - 1) / each);
    const bool shares = cpu_helps && home < 0 && tokens <= 8;
    if (home < 0)
        streamer->route(layer, ids.data(), top_k * sizeof(int32_t), top_k, tokens, {input.data(), input.size()},
                        shares);
    std::vector<int> good_parts(ids.size());
    for (int part = 0; part < kMaxParts; ++part) {
        for (int pass = 0; pass < (home < 0 ? streamer->passes() : 1); ++pass) {
            Leased leased;
            if (shares) start_cpu_share(layer, part);
            if (home < 0)
                leased = gpus.empty() ? lease_on_host(pass, part, ids) : lease_on_gpu(layer, pass, part, ids.size());
            for (size_t i = 0; home >= 0 && i < ids.size(); ++i)
                leased.push_back(gpus[layout.bank_of_layer[layer]]->data(home + ids[i], part));
            if (shares && streamer->finish_cpu_share()) {
                for (size_t position = 0; position < shared_.size(); ++position) {
                    REQUIRE(matched_[position] == 1);
                    for (size_t i = 0; i < ids.size(); ++i) good_parts[i] += ids[i] == shared_[position];
                }
            }
            // Other reads and copies go on, and must leave these bytes alone.
            if (!shares || part == kMaxParts - 1) streamer->look_ahead();
            compute();
            for (size_t i = 0; i < ids.size(); ++i) {
                if (!leased[i]) continue;
                const bool own = matches(layer, ids[i], part, leased[i]);
                if (!own) REQUIRE((gpus.empty() && std::count(leased[i], leased[i] + 64, 0) == 64));
                good_parts[i] += own;
            }
        }
    }
    return int(std::count(good_parts.begin(), good_parts.end(), kMaxParts));
}

// The bytes must be the expert's own both before and after the time that they take.
void Rig::start_cpu_share(int layer, int part) {
    shared_layer_ = layer;
    shared_ = streamer->cpu_share(part);
    matched_.assign(shared_.size(), 0);
    const auto tile = [](void* self, int32_t position, int32_t part, const void* weights, int32_t, int32_t) {
        Rig& rig = *static_cast<Rig*>(self);
        const auto is_own = [&] {
            return rig.matches(rig.shared_layer_, rig.shared_[position], part, static_cast<const uint8_t*>(weights));
        };
        const bool before = is_own();
        rig.compute_on_cpu(rig.index.layers[rig.shared_layer_].parts[part].bytes);
        rig.matched_[position] += before && is_own();
    };
    if (!shared_.empty()) streamer->start_cpu_share({tile, this});
}

std::string Rig::run(const std::vector<int32_t>& ids, Streamer::Batch batch) {
    batch.tokens = int(ids.size()) / index.top_k;
    streamer->begin_batch(batch);
    size_t served = 0;
    for (size_t layer = 0; layer < index.layers.size(); ++layer) served += run_layer(int(layer), ids);
    const std::string cause = streamer->end_batch();
    if (cause.empty()) REQUIRE(served == ids.size() * index.layers.size());
    return cause;
}

int Rig::run_random(std::minstd_rand& random, int tokens, float drift, Streamer::Batch batch) {
    const int width = index.experts, layers = int(index.layers.size());
    std::vector<float> input(tokens * width);
    std::vector<int32_t> ids, order(width);
    int distinct = 0, served = 0;
    batch.tokens = tokens;
    streamer->begin_batch(batch);
    for (int layer = 0; layer < layers; ++layer) {
        const float fresh = layer ? drift : 1;
        for (float& value : input) value = (1 - fresh) * value + fresh * (random() % 10000);
        ids.clear();
        for (const float* scores = input.data(); scores != input.data() + input.size(); scores += width) {
            std::iota(order.begin(), order.end(), 0);
            std::partial_sort(order.begin(), order.begin() + index.top_k, order.end(),
                              [&](int a, int b) { return scores[a] > scores[b]; });
            ids.insert(ids.end(), order.begin(), order.begin() + index.top_k);
        }
        served += run_layer(layer, ids, streamer->wants_input(layer) ? input : std::vector<float>());
        distinct += was_at_home_ ? index.top_k : int(std::set(ids.begin(), ids.end()).size());
    }
    if (std::string cause = streamer->end_batch(); !cause.empty()) return error = std::move(cause), -1;
    REQUIRE(served == tokens * index.top_k * layers);
    return distinct;
}

int Rig::run_pass(int micro_batches, const Routes& routes) {
    std::vector<Stop> stops;
    for (int layer = 0; layer < int(index.layers.size()); ++layer) stops.push_back({layer, true});
    Stages stages(streamer->live_shape(), stops, micro_batches, Stages::Cuts::ByRoutes);
    if (!stages.possible()) return 0;
    const int tokens = int(routes(0, 0).size()) / index.top_k;
    for (int count = 1;; ++count, stages.advance()) {
        for (int i = 0; i < micro_batches; ++i) {
            const Stage stage = stages.current();
            const Streamer::Staging staging{stage, stages.share_of(tokens), (micro_batches - 1 - i) * tokens,
                                            count == 1 && i == 0 ? micro_batches * tokens : 0};
            streamer->begin_batch({tokens, nullptr, false, false, {}, nullptr, staging});
            for (int layer = stage.first; layer < stage.end; ++layer)
                REQUIRE(run_layer(layer, routes(layer, i)) == tokens * index.top_k);
            if (!stages.is_last())
                streamer->foresee(stage.end, routes(stage.end, i).data(), index.top_k * sizeof(int32_t), index.top_k,
                                  tokens);
            if (streamer->is_dense()) stages.read_whole();
            REQUIRE(streamer->end_batch() == "");
        }
        if (stages.is_last()) return count;
    }
}

int Rig::run_shelved_pass(uint64_t bytes, int micro_batches, const Routes& routes) {
    const std::vector<int> borrowed = streamer->borrow_slots(0, bytes);
    for (size_t bank = 0; bank < gpus.size(); ++bank) gpus[bank]->overwrite(borrowed[bank]);
    run_pass(micro_batches, routes);
    for (size_t bank = 0; bank < gpus.size(); ++bank) REQUIRE(gpus[bank]->is_overwritten(borrowed[bank]));
    streamer->return_slots(borrowed);
    return std::accumulate(borrowed.begin(), borrowed.end(), 0);
}

Rig::Leased Rig::lease_on_host(int pass, int part, const std::vector<int32_t>& ids) {
    Leased leased(ids.size());
    streamer->pin(pass, part);
    for (size_t position = 0; position < streamer->lease().experts.size(); ++position) {
        const uint8_t* data = streamer->wait(int(position), part);
        for (size_t i = 0; i < ids.size(); ++i)
            leased[i] = ids[i] == streamer->lease().experts[position] ? data : leased[i];
    }
    return leased;
}

Rig::Leased Rig::lease_on_gpu(int layer, int pass, int part, size_t count) {
    std::vector<int32_t> slots(count);
    Leased leased;
    streamer->remap(pass, part, part + 1, slots.data());
    for (const Lease::InRam& each : streamer->lease().in_ram) loans += part > 0 && each.first_sent == part;
    for (int32_t slot : slots)
        leased.push_back(slot < 0 ? nullptr : gpus[layout.bank_of_layer[layer]]->data(slot, part));
    return leased;
}

int Rig::count_lines(const char* piece) {
    const std::lock_guard lock(log_mutex_);
    return int(
        std::count_if(lines_.begin(), lines_.end(), [&](const std::string& line) { return contains(line, piece); }));
}

}  // namespace moe::test
