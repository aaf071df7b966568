// Streams one weight through a bare ggml graph, and compares with the same weight in memory.
// Usage: stream-without-llama SCRATCH_FILE DEVICE
#include <cstring>
#include <random>

#include "bind/ggml/streamed_weights.h"
#include "platform/platform.h"

using namespace moe;

namespace {

constexpr int kWidth = 64, kExperts = 8, kTopK = 2;
constexpr char kName[] = "blk.0.ffn_down_exps.weight";

std::vector<float> noise(size_t count) {
    static std::minstd_rand random;
    std::vector<float> values(count);
    for (float& value : values) value = random() % 2000 / 1000.f - 1;
    return values;
}

std::vector<char> contents(const ggml_tensor* tensor) {
    std::vector<char> bytes(ggml_nbytes(tensor));
    ggml_backend_tensor_get(tensor, bytes.data(), 0, bytes.size());
    return bytes;
}

}  // namespace

int main(int, char** arguments) {
    ggml_backend_load_all();
    ggml_backend_dev_t device = ggml_backend_dev_by_name(arguments[2]);
    const ggml_backend_ptr backend(ggml_backend_dev_init(device, nullptr));
    const ggml_context_ptr owner(ggml_init({MiB, nullptr, true}));
    ggml_context* context = owner.get();
    ggml_tensor* resident = ggml_new_tensor_3d(context, GGML_TYPE_F32, kWidth, kWidth, kExperts);
    ggml_tensor* streamed = ggml_set_name(ggml_dup_tensor(context, resident), kName);

    Environment& environment = system_environment();
    const std::vector<float> values = noise(ggml_nelements(resident));
    environment.replace(arguments[1], {reinterpret_cast<const char*>(values.data()), ggml_nbytes(resident)});
    const TensorEntry entry{kName, GGML_TYPE_F32, {kWidth, kWidth, kExperts}, ggml_nbytes(resident), 0, 0};
    StreamedWeights::Options options;
    options.settings.slots = Budget{Budget::Unit::Count, 3};
    options.settings.warm = false;
    options.choice.usual = [&](int) { return device; };
    options.log = [](const std::string& line) { puts(line.c_str()); };
    auto weights =
        std::make_unique<StreamedWeights>(environment, Index({environment.open(arguments[1])}, {entry}, kTopK),
                                          StreamedWeights::Placeholders{{kName, streamed}}, options);

    ggml_tensor* input = ggml_new_tensor_3d(context, GGML_TYPE_F32, kWidth, 1, 1);
    ggml_tensor* ids = ggml_new_tensor_2d(context, GGML_TYPE_I32, kTopK, 1);
    ggml_tensor* results[] = {ggml_mul_mat_id(context, resident, input, ids),
                              ggml_mul_mat_id(context, streamed, input, ids)};
    ggml_cgraph* graph = ggml_new_graph(context);
    for (ggml_tensor* result : results) ggml_build_forward_expand(graph, result);
    const ggml_backend_buffer_ptr memory(ggml_backend_alloc_ctx_tensors(context, backend.get()));
    ggml_backend_tensor_set(resident, values.data(), 0, ggml_nbytes(resident));

    for (int32_t first = 0; first < kExperts; ++first) {
        const int32_t route[kTopK] = {first, (first + 3) % kExperts};
        ggml_backend_tensor_set(ids, route, 0, sizeof route);
        ggml_backend_tensor_set(input, noise(kWidth).data(), 0, ggml_nbytes(input));
        Streamer::Batch batch;
        batch.tokens = 1;
        weights->begin_batch(batch);
        ggml_backend_graph_compute(backend.get(), graph);
        if (!weights->end_batch().empty() || contents(results[0]) != contents(results[1])) return 1;
    }
    printf("evictions %.0f\n", weights->report().counter("evictions"));

    const uint32_t handle = ggml_expert_stream_of(streamed)->handle;
    weights.reset();
    return ggml_expert_stream_find(handle) ? 2 : 0;
}
