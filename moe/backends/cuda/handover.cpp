#include "backends/cuda/handover.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "backends/cuda/table.h"
#include "backends/passes.h"

namespace moe::cuda {
namespace {

constexpr int64_t kMostCapturedTokens = 32;
constexpr size_t kAlignment = 256;
constexpr size_t kOverrun = 512 * sizeof(float);  // the kernels pad a row to 512 weights, and read them

bool is_choice(const ggml_tensor* node) {
    return node->op == GGML_OP_CUSTOM;
}

ggml_expert_stream* stream_of(const ggml_tensor* node) {
    return ggml_expert_stream_of(is_choice(node) ? node : node->src[0]);
}

char* slot_address(const ggml_expert_stream* stream, int32_t slot) {
    const ggml_tensor& binding = stream->bank->bindings[slot / stream->bank->each];
    return static_cast<char*>(binding.data) + slot % stream->bank->each * binding.nb[2];
}

char* home_of(const ggml_tensor* weights) {
    ggml_expert_stream* stream = ggml_expert_stream_of(weights);
    const int32_t first = stream->call->home(stream);
    return first < 0 ? nullptr : slot_address(stream, first);
}

// The same for all of a layer's matmuls.
bool cpu_may_help(const ggml_expert_stream* stream, int64_t experts, const ggml_tensor* ids) {
    const int64_t rows = ggml_nelements(ids);
    return ids->ne[1] <= stream->twin_tokens && rows <= Exchange::kMostRows && experts <= UINT16_MAX &&
           std::min(experts, rows) <= stream->bank->slots;
}

bool overlap(const ggml_tensor* a, const ggml_tensor* b) {
    const auto start = [](const ggml_tensor* tensor) { return reinterpret_cast<uintptr_t>(tensor->data); };
    return start(a) < start(b) + ggml_nbytes(b) && start(b) < start(a) + ggml_nbytes(a);
}

char* marked(char* table) {
    return reinterpret_cast<char*>(reinterpret_cast<uintptr_t>(table) | GGML_CUDA_TABLE_MARK);
}

// A copy that upstream's code takes for ordinary weights.
ggml_tensor placed_at(const ggml_tensor* weights, char* data) {
    ggml_tensor placed = *weights;
    placed.flags &= ~GGML_TENSOR_FLAG_STREAMED;
    placed.data = data;
    return placed;
}

}  // namespace

bool Handover::may_capture(const ggml_tensor* node) {
    if (!(is_choice(node) || node->op == GGML_OP_MUL_MAT_ID) || !stream_of(node)) return true;
    if (is_choice(node)) return node->ne[1] <= kMostCapturedTokens;
    return node->ne[2] <= kMostCapturedTokens && !may_need_passes(node, stream_of(node));
}

void Handover::begin(const Capture* capture) {
    capture_ = capture;
    if (capture) *capture->script = {};
}

void Handover::end() {
    capture_ = nullptr;
    cpu_share_.abandon();
    if (ggml_expert_stream* stream = std::exchange(routed_, nullptr)) stream->call->look_ahead(stream);
}

// Doubling bounds what the outgrown ones waste.
char* Handover::room(Buffer& buffer, size_t bytes) {
    if (bytes <= buffer.bytes) return buffer.memory.get();
    bytes = std::max(bytes, 2 * buffer.bytes);
    Memory memory = buffer.pinned ? card_->pin(bytes) : card_->allocate(bytes);
    if (!memory) throw NoRoom();
    outgrown_.push_back(std::exchange(buffer.memory, std::move(memory)));
    buffer.bytes = bytes;
    return buffer.memory.get();
}

// It is large, and no captured graph names it, so the old goes before the new comes.
char* Handover::scratch(size_t bytes) {
    if (bytes <= scratch_.bytes) return scratch_.memory.get();
    card_->synchronize();
    scratch_ = {false};
    return room(scratch_, bytes);
}

void Handover::give_up(ggml_expert_stream* stream, ggml_tensor* result) {
    stream->call->fail(stream, "the GPU has no room for the experts' hand-over: lower ONEBIT_MOE_SLOTS");
    card_->clear(result->data, ggml_nbytes(result));
    ids_ = nullptr;
    if (capture_) capture_->script->spoiled = true;
}

void Handover::choose(ggml_tensor* node) try {
    Step step{*node, node};
    post(step, stream_of(node));
    step.route.cpu_helps = cpu_may_help(stream_of(node), node->src[0]->ne[0], node);
    perform(step, true);
    card_->upload(node->data, step.chosen, ggml_nbytes(node));
} catch (const NoRoom&) {
    give_up(stream_of(node), node);
}

void Handover::multiply(const ggml_tensor* node, const ggml_tensor* gate, ggml_tensor* result, const Kernel& kernel,
                        const std::optional<Epilogue>& twin) try {
    ggml_expert_stream* const stream = stream_of(node);
    Step step{*node, node->src[2]};
    step.home = home_of(node->src[0]);
    if (step.home) {
        perform(step, false);
        const ggml_tensor weights = placed_at(node->src[0], step.home);
        const ggml_tensor gates = gate ? placed_at(gate, home_of(gate)) : ggml_tensor();
        return kernel(&weights, gate ? &gates : nullptr, result);
    }
    const bool is_new = stream->call->claim(stream, step.ids);
    if (!is_new && !ids_) throw NoRoom();
    make_tables(step, gate);
    if (twin && cpu_may_help(stream, node->src[0]->ne[2], step.ids)) share(step, result, *twin);
    if (!is_new && cpu_helps_ && !step.shared) {
        stream->call->fail(stream,
                           "the card took another kernel than the CPU's was compared with: set ONEBIT_MOE_CPU_SHARE=0");
        if (capture_) capture_->script->spoiled = true;
    }
    if (is_new) post(step, stream);
    if (may_need_passes(node, stream)) return run_in_passes(step, result, kernel);
    // A layer that waits for the drive runs gate and up while down is still landing.
    perform(step, is_new || step.shared || stream->call->stalls(stream));
    run(step, result, kernel);
    step.collects = true;
    if (step.shared) perform(step, true);
} catch (const NoRoom&) {
    give_up(stream_of(node), result);
}

// Each part has its own, so one is never rewritten before the next route has shown that the card is past it.
void Handover::make_tables(Step& step, const ggml_tensor* gate) {
    const ggml_tensor* weights[] = {step.node.src[0], gate};
    for (int i = 0; i < 2 && weights[i]; ++i) {
        const int part = ggml_expert_stream_of(weights[i])->part;
        const size_t bytes = weights[i]->ne[2] * sizeof(int64_t);
        step.tables[i] = {weights[i], reinterpret_cast<int64_t*>(room(mail_[part], bytes)), room(tables_[part], bytes)};
    }
    step.zeros = room(zeros_, weights[0]->nb[2] + kOverrun);
}

// As with the tables, each part has its own memory.
void Handover::share(Step& step, const ggml_tensor* result, const Epilogue& epilogue) {
    const ggml_tensor* const input = step.node.src[1];
    ggml_expert_stream *stream = stream_of(&step.node), *gate = ggml_expert_stream_of(step.tables[1].weights);
    const auto sums_of = [&](const ggml_expert_stream* of) {
        return of ? reinterpret_cast<float*>(room(sums_[of->part], ggml_nelements(result) * sizeof(float))) : nullptr;
    };
    const auto box = [&](Buffer* buffers, const ggml_tensor* tensor) {
        return CpuShare::Box(room(buffers[stream->part], CpuShare::Box::bytes_for(rows_of(tensor))), rows_of(tensor));
    };
    const bool may_be_an_input = stream->part + 1 < stream->parts && result->ne[0] % twin::kInputBlock == 0;
    step.shared = {input,
                   result,
                   rows_of(input),
                   rows_of(result),
                   step.node.src[0]->type,
                   epilogue,
                   stream,
                   gate,
                   sums_of(stream),
                   sums_of(gate),
                   box(inputs_, input),
                   may_be_an_input ? box(results_, result) : CpuShare::Box(),
                   reinterpret_cast<uint32_t*>(room(ended_, sizeof(uint32_t)))};
}

// Sends a route to the host: the ids, or without them the scores to choose from.
void Handover::post(Step& step, ggml_expert_stream* stream) {
    const bool chooses = is_choice(&step.node);
    const ggml_tensor* sources[] = {chooses ? step.node.src[0] : step.ids, chooses ? step.node.src[1] : nullptr,
                                    stream->call->input(stream, &step.node)};
    const size_t route_bytes = ggml_nelements(step.ids) * sizeof(int32_t);
    size_t offsets[3], bytes = kAlignment + GGML_PAD(route_bytes, kAlignment);
    for (int i = 0; i < 3; ++i) {
        offsets[i] = bytes;
        if (sources[i]) bytes += GGML_PAD(ggml_nelements(sources[i]) * sizeof(uint32_t), kAlignment);
    }
    char* const inbox = room(inbox_, bytes);
    step.arrived = reinterpret_cast<std::atomic<uint32_t>*>(inbox);
    step.chosen = reinterpret_cast<int32_t*>(inbox + kAlignment);

    Post post{{}, step.arrived};
    for (int i = 0; i < 3; ++i) {
        if (!sources[i]) continue;
        const bool packed = ggml_is_contiguous(sources[i]);
        post.parcels[i] = {static_cast<const uint32_t*>(sources[i]->data),
                           reinterpret_cast<uint32_t*>(inbox + offsets[i]), uint32_t(sources[i]->ne[0]),
                           uint32_t(ggml_nrows(sources[i])),
                           uint32_t(packed ? sources[i]->ne[0] : sources[i]->nb[1] / sizeof(uint32_t))};
    }
    if (step.shared) {
        post.input = step.shared->input;
        post.quantized = step.shared->input_box.values;
    }
    card_->post(post);
    const auto floats = [&](int i) { return reinterpret_cast<const float*>(post.parcels[i].to); };
    step.route = {int32_t(step.ids->ne[0]),
                  int32_t(step.ids->ne[1]),
                  chooses ? nullptr : post.parcels[0].to,
                  step.ids->ne[0] * sizeof(int32_t),
                  floats(0),
                  floats(1),
                  floats(2),
                  0,
                  step.shared.has_value()};
}

// Without a cut, the step is served before the chunk that it lies in.
void Handover::perform(Step& step, bool cut) {
    if (!capture_) return serve(step);
    if (cut) capture_->launch();
    step.chunks_before = capture_->chunks();
    capture_->script->steps.push_back(step);
    serve(step);
    if (cut) capture_->resume();
}

void Handover::serve(const Step& step) {
    if (step.collects) return cpu_share_.collect(*step.shared);
    ggml_expert_stream* const stream = stream_of(&step.node);
    const bool is_new = stream->call->claim(stream, step.ids);
    if (step.home && is_new) stream->call->skip_route(stream, step.ids);
    if (step.arrived) take_route(step);
    if (step.shared) cpu_share_.start(*step.shared, ids_);
    if (step.zeros) fill(step, 0);
}

void Handover::take_route(const Step& step) {
    ggml_expert_stream* const stream = stream_of(&step.node);
    if (ggml_expert_stream* before = std::exchange(routed_, stream)) before->call->look_ahead(before);
    ggml_expert_route route = step.route;
    if (!stream->call->input(stream, &step.node)) route.input = nullptr;
    const auto start = std::chrono::steady_clock::now();
    card_->wait_for(*step.arrived);
    route.waited_ns = std::chrono::nanoseconds(std::chrono::steady_clock::now() - start).count();
    step.arrived->store(0, std::memory_order_relaxed);
    stream->call->route(stream, &route, step.chosen);
    ids_ = route.ids ? static_cast<const int32_t*>(route.ids) : step.chosen;
    cpu_helps_ = route.cpu_helps;
    step.shared ? cpu_share_.routed(step.shared->input_tensor, step.shared->input_box.values)
                : cpu_share_.routed(nullptr, {});
}

// An expert without a slot, in a warm-up, after an error or in another pass, gets zeros for its weights.
void Handover::fill(const Step& step, int pass) {
    ggml_expert_stream* first = ggml_expert_stream_of(step.tables[0].weights);
    ggml_expert_stream* last = step.tables[1].weights ? ggml_expert_stream_of(step.tables[1].weights) : first;
    if (last->part < first->part) std::swap(first, last);
    slots_.resize(ggml_nelements(step.ids));
    first->call->remap(first, pass, last->part + 1, slots_.data());

    for (const Step::Table& table : step.tables) {
        if (!table.weights) continue;
        const ggml_expert_stream* stream = ggml_expert_stream_of(table.weights);
        for (size_t i = 0; i < slots_.size(); ++i) {
            if (ids_[i] < 0 || ids_[i] >= table.weights->ne[2]) continue;
            const char* address = slots_[i] < 0 ? step.zeros : slot_address(stream, slots_[i]);
            table.mail[ids_[i]] = reinterpret_cast<intptr_t>(address) - ids_[i] * int64_t(table.weights->nb[2]) -
                                  reinterpret_cast<intptr_t>(marked(table.on_card));
        }
    }
}

void Handover::run(const Step& step, ggml_tensor* result, const Kernel& kernel) {
    ggml_tensor placed[2] = {};
    for (int i = 0; i < 2 && step.tables[i].weights; ++i) {
        const Step::Table& table = step.tables[i];
        card_->upload(table.on_card, table.mail, table.weights->ne[2] * sizeof(int64_t));
        placed[i] = placed_at(table.weights, marked(table.on_card));
    }
    kernel(&placed[0], step.tables[1].weights ? &placed[1] : nullptr, result);
}

// Each pass is the whole matmul, so later ones go to scratch and their own rows are copied over. A fused result may lie
// where a source does, and then it is written last.
void Handover::run_in_passes(const Step& step, ggml_tensor* result, const Kernel& kernel) {
    ggml_expert_stream* const stream = stream_of(&step.node);
    if (step.arrived) take_route(step);
    const int passes = stream->call->passes(stream);
    if (passes == 1) {
        fill(step, 0);
        return run(step, result, kernel);
    }
    const size_t bytes = ggml_nbytes(result), spacing = GGML_PAD(bytes, kAlignment);
    const bool in_place = !overlap(result, step.node.src[1]) && !overlap(result, step.ids);
    char* const later = scratch(in_place ? spacing : 2 * spacing);
    char* const gathered = in_place ? static_cast<char*>(result->data) : later + spacing;
    auto* const slots = reinterpret_cast<int32_t*>(room(pass_slots_, ggml_nelements(step.ids) * sizeof(int32_t)));
    ggml_tensor moved = *result;
    for (int pass = 0; pass < passes; ++pass) {
        card_->synchronize();  // whatever reads these slots must be done
        fill(step, pass);
        moved.data = pass == 0 ? gathered : later;
        run(step, &moved, kernel);
        if (pass == 0) continue;
        std::copy(slots_.begin(), slots_.end(), slots);
        card_->copy_rows(gathered, moved.data, slots, slots_.size(), result->nb[1]);
    }
    if (!in_place) card_->copy(result->data, gathered, bytes);
}

char* Handover::weights_for(char* weights, int expert) const {
    for (size_t part = 0; part < std::size(tables_); ++part) {
        if (weights != marked(tables_[part].memory.get())) continue;
        const int64_t distance = reinterpret_cast<const int64_t*>(mail_[part].memory.get())[expert];
        return reinterpret_cast<char*>(reinterpret_cast<intptr_t>(weights) + distance);
    }
    return weights;
}

bool Handover::is_outdated(const Script& script) {
    return script.spoiled || std::any_of(script.steps.begin(), script.steps.end(), [](const Step& step) {
               ggml_expert_stream* const stream = stream_of(&step.node);
               if (step.arrived && !step.route.input && stream->call->input(stream, &step.node)) return true;
               return !is_choice(&step.node) && home_of(step.node.src[0]) != step.home;
           });
}

void Handover::replay(const Script& script, size_t chunks, const std::function<void(size_t)>& launch) {
    auto step = script.steps.begin();
    for (size_t chunk = 0; chunk < chunks; ++chunk) {
        for (; step != script.steps.end() && step->chunks_before == chunk; ++step) serve(*step);
        launch(chunk);
    }
}

}  // namespace moe::cuda
