// The hand-over between a Vulkan graph and the expert cache. Compiled into the Vulkan backend.
//
// At a layer's first streamed node the commands so far are submitted, ending in a copy of the ids to
// the host. Recording goes on while the GPU runs them. Just before the next submission the host
// takes the ids, pins, waits for the drive and writes the slots. Nothing is ever submitted that
// waits for the host, so a stalled read leaves the GPU idle and cannot trip the driver's watchdog.
//
// A matmul is upstream's kernel once for each of the bank's bindings, on the rows whose experts lie in it.
#include <numeric>
#include <utility>

#include "backends/passes.h"
#include "backends/vulkan/hooks.h"
#include "backends/vulkan/limits.h"
#include "ggml-cpp.h"

using moe::may_need_passes;

namespace {

constexpr int kMostDecodeTokens = 8;  // upstream's limit for its matrix-vector kernels
constexpr size_t kAlignment = moe::vulkan::kBindingAlignment;
constexpr int32_t kZeroed = -1, kLeft = -2;  // ids for which the kernels compute no row
// With more, the host waits for the route before it records, and leaves out those that it does not name.
constexpr int kMostBindingsUnseen = 4;
constexpr auto kSpin = std::chrono::milliseconds(2);

class Handover {
public:
    explicit Handover(ggml_backend_vk_context* ctx)
        : ctx_(ctx), device_(ctx->device), fence_(device_->device.createFence({})) {}
    ~Handover() { device_->device.destroyFence(fence_); }

    static Handover& of(ggml_backend_vk_context* ctx) {
        if (!ctx->expert_handover) ctx->expert_handover = std::make_shared<Handover>(ctx);
        return *static_cast<Handover*>(ctx->expert_handover.get());
    }

    bool holds_submit() const { return (!served_ || filled_ < stages_) && route_.tokens <= kMostDecodeTokens; }

    void choose(vk_context& commands, ggml_tensor* node) {
        ggml_expert_stream* stream = ggml_expert_stream_of(node);
        stream->call->claim(stream, node);
        home_ = -1;
        post(commands, stream, node, nullptr);
        const vk_subbuffer ids = ggml_vk_tensor_subbuffer(ctx_, node);
        commands->s->buffer->buf.copyBuffer(mail_->buffer, ids.buffer->buffer,
                                            {{kChosenAt, ids.offset, ggml_nbytes(node)}});
        ggml_vk_sync_buffers(ctx_, commands);
    }

    void multiply(vk_context& commands, const ggml_cgraph* graph, int index) {
        ggml_tensor* node = graph->nodes[index];
        ggml_expert_stream* stream = ggml_expert_stream_of(node->src[0]);
        if (stream->call->claim(stream, node->src[2])) {
            home_ = stream->call->skip_route(stream, node->src[2]);
            if (home_ < 0) post(commands, stream, node, node->src[2]);
        }
        if (home_ >= 0) return multiply_at_home(commands, graph, index, stream);
        if (may_need_passes(node, stream)) return multiply_in_passes(commands, graph, index);

        if (stages_ == 0) find_bindings(stream);
        // A layer that waits for the drive runs gate and up while down is still landing.
        const bool is_last = stream->part + 1 == stream->parts, stalls = stream->call->stalls(stream);
        const bool split = stages_ == 1 && filled_ == 0 && is_last && stalls;
        if (split) ggml_vk_ctx_begin(device_, commands);
        if (split || stages_ == 0) open_stage(commands);
        run_kernels(commands, graph, index, stream);
        if (is_last && served_ && filled_ < stages_ && !stalls) submit(commands, {});  // the GPU is waiting
    }

private:
    // The mail buffer has areas as large as a route: the chosen ids, and each stage's slots for each binding. The
    // device has a copy of it.
    static constexpr size_t kChosenAt = 0;
    static constexpr int kStages = 2;
    size_t area(int stage, size_t nth_binding) const { return (1 + stage * bindings_ + nth_binding) * area_bytes_; }
    template <class Value>
    Value* mail(size_t offset) const {
        return reinterpret_cast<Value*>(static_cast<uint8_t*>(mail_->ptr) + offset);
    }

    // Outgrown buffers are kept, as recorded commands may name them. Doubling bounds the waste.
    void grow(ggml_backend_buffer_ptr& buffer, size_t bytes) {
        if (buffer && ggml_backend_buffer_get_size(buffer.get()) >= bytes) return;
        const size_t size = std::max(bytes, buffer ? 2 * ggml_backend_buffer_get_size(buffer.get()) : 0);
        outgrown_.push_back(std::move(buffer));
        buffer.reset(ggml_backend_buft_alloc_buffer(&device_->buffer_type, size));
        if (!buffer) throw vk::OutOfDeviceMemoryError("no room for the experts' hand-over");
    }

    void grow_host(vk_buffer& buffer, size_t bytes) {
        using Memory = vk::MemoryPropertyFlagBits;
        if (buffer && buffer->size >= bytes) return;
        outgrown_host_.push_back(buffer);
        const auto visible = Memory::eHostVisible | Memory::eHostCoherent;
        buffer = ggml_vk_create_buffer_check(device_, std::max(bytes, buffer ? 2 * buffer->size : 0),
                                             visible | Memory::eHostCached, visible);
    }

    // Submits what is recorded and goes on recording into the same context, as upstream's callers expect.
    void submit(vk_context& commands, vk::Fence fence) {
        ggml_vk_ctx_end(commands);
        send(commands, fence);
        ggml_vk_ctx_begin(device_, commands);
    }

    void send(vk_context& commands, vk::Fence fence) {
        for (const auto& copy : commands->in_memcpys) memcpy(copy.dst, copy.src, copy.n);
        for (const auto& fill : commands->memsets) memset(fill.dst, fill.val, fill.n);
        commands->in_memcpys.clear();
        commands->memsets.clear();
        ggml_vk_submit(commands, fence);
        ctx_->submit_pending = true;
    }

    void wait_for_fence() {
        // A software device needs the core that spinning would take.
        const bool spin = device_->properties.deviceType != vk::PhysicalDeviceType::eCpu;
        const auto deadline = std::chrono::steady_clock::now() + kSpin;
        while (device_->device.getFenceStatus(fence_) != vk::Result::eSuccess) {
            if (spin && std::chrono::steady_clock::now() < deadline) continue;
            VK_CHECK(device_->device.waitForFences({fence_}, true, UINT64_MAX), "expert hand-over", device_);
        }
        device_->device.resetFences({fence_});
    }

    // Sends a route to the host: the ids, or without them the scores to choose from.
    void post(vk_context& commands, ggml_expert_stream* stream, const ggml_tensor* node, const ggml_tensor* ids) {
        const ggml_tensor* sources[] = {ids ? ids : node->src[0], ids ? nullptr : node->src[1],
                                        stream->call->input(stream, node)};
        size_t offsets[3], bytes = 0;
        for (int i = 0; i < 3; ++i) {
            offsets[i] = bytes;
            if (sources[i]) bytes += GGML_PAD(ggml_nbytes(sources[i]), kAlignment);
        }
        grow_host(inbox_, bytes);

        ggml_vk_sync_buffers(ctx_, commands);
        vk::CommandBuffer& buffer = commands->s->buffer->buf;
        const void* copies[3] = {};
        for (int i = 0; i < 3; ++i) {
            if (!sources[i]) continue;
            const vk_subbuffer from = ggml_vk_tensor_subbuffer(ctx_, sources[i], true);
            const size_t start = from.offset + get_misalign_bytes(ctx_, sources[i]);
            buffer.copyBuffer(from.buffer->buffer, inbox_->buffer, {{start, offsets[i], ggml_nbytes(sources[i])}});
            copies[i] = static_cast<uint8_t*>(inbox_->ptr) + offsets[i];
        }
        ggml_vk_show_copies_to_host(buffer);
        submit(commands, fence_);  // which first serves the previous layer
        if (stream_) stream_->call->look_ahead(stream_);

        const ggml_tensor* shape = ids ? ids : node;
        route_ = {int32_t(shape->ne[0]),
                  int32_t(shape->ne[1]),
                  ids ? copies[0] : nullptr,
                  shape->nb[1],
                  static_cast<const float*>(copies[0]),
                  static_cast<const float*>(copies[1]),
                  static_cast<const float*>(copies[2]),
                  0,
                  false};
        stream_ = stream;
        served_ = false;
        stages_ = filled_ = 0;
        area_bytes_ = GGML_PAD(route_bytes(), kAlignment);
        bindings_ = (stream->bank->slots + stream->bank->each - 1) / stream->bank->each;
        grow_host(mail_, area(kStages, 0));
        grow(slot_memory_, area(kStages, 0));
        slots_.resize(size_t(route_.top_k) * route_.tokens);
        hold(commands);
    }

    size_t route_bytes() const { return size_t(route_.top_k) * route_.tokens * sizeof(int32_t); }

    void hold(vk_context& commands) {
        commands->before_submit = [this](vk_context& recorded) { release(recorded); };
    }

    void serve() {
        if (std::exchange(served_, true)) return;
        const auto start = std::chrono::steady_clock::now();
        wait_for_fence();
        route_.waited_ns = std::chrono::nanoseconds(std::chrono::steady_clock::now() - start).count();
        stream_->call->route(stream_, &route_, mail<int32_t>(kChosenAt));
    }

    // Runs before the commands that follow a hand-over are submitted.
    void release(vk_context& commands) {
        serve();
        for (bool all_there = true; filled_ < stages_; ++filled_) {
            if (!all_there) {  // the early stage can go ahead
                vk_sequence late = std::move(commands->seqs.back());
                commands->seqs.pop_back();
                send(commands, {});
                commands->seqs.push_back(std::move(late));
            }
            all_there = stream_->call->remap(stream_, 0, stream_->parts - (stages_ - filled_ - 1), slots_.data());
            fill(filled_, true);
        }
    }

    void find_bindings(ggml_expert_stream* stream) {
        used_.resize(bindings_);
        std::iota(used_.begin(), used_.end(), 0);
        if (bindings_ <= (route_.tokens <= kMostDecodeTokens ? kMostBindingsUnseen : 1)) return;
        serve();
        stream->call->remap(stream, 0, 0, slots_.data());
        note_bindings();
    }

    // At least one, whose kernel zeroes the rows without a slot.
    void note_bindings() {
        std::vector<bool> named(bindings_);
        for (const int32_t slot : slots_) {
            if (slot >= 0) named[slot / stream_->bank->each] = true;
        }
        used_.clear();
        for (int binding = 0; binding < bindings_; ++binding) {
            if (named[binding]) used_.push_back(binding);
        }
        if (used_.empty()) used_ = {0};
    }

    // The host fills its areas before these commands run.
    void open_stage(vk_context& commands) {
        use_areas(commands, stages_++);
        hold(commands);
    }

    void use_areas(vk_context& commands, int stage) {
        stage_ = stage;
        vk_buffer& memory = ggml_vk_memory_of(slot_memory_.get());
        if (memory->ptr) return;
        ggml_vk_buffer_copy_async(commands, memory, area(stage, 0), mail_, area(stage, 0), used_.size() * area_bytes_);
        ggml_vk_sync_buffers(ctx_, commands);
    }

    void fill(int stage, bool zeroes) {
        const int32_t each = stream_->bank->each;
        auto* const mapped = static_cast<uint8_t*>(ggml_vk_memory_of(slot_memory_.get())->ptr);
        for (size_t nth = 0; nth < used_.size(); ++nth) {
            int32_t* id = mail<int32_t>(area(stage, nth));
            const int32_t first = used_[nth] * each, without_slot = zeroes && nth == 0 ? kZeroed : kLeft;
            for (const int32_t slot : slots_)
                *id++ = slot < 0 ? without_slot : slot >= first && slot - first < each ? slot - first : kLeft;
            if (mapped) memcpy(mapped + area(stage, nth), mail<void>(area(stage, nth)), route_bytes());
        }
    }

    // Upstream's kernel, with other weights and ids.
    void run_kernel(vk_context& commands, const ggml_cgraph* graph, int index, ggml_tensor weights, ggml_tensor ids) {
        ggml_tensor** const sources = graph->nodes[index]->src;
        ggml_tensor *const own_weights = std::exchange(sources[0], &weights),
                           *own_ids = std::exchange(sources[2], &ids);
        ggml_vk_mul_mat_id(ctx_, commands, graph, index);
        sources[0] = own_weights;
        sources[2] = own_ids;
    }

    // The node's own ids, on the part of the bank that is its layer.
    void multiply_at_home(vk_context& commands, const ggml_cgraph* graph, int index, const ggml_expert_stream* stream) {
        const ggml_tensor* node = graph->nodes[index];
        ggml_tensor layer = stream->bank->bindings[home_ / stream->bank->each];
        layer.ne[2] = node->src[0]->ne[2];
        layer.nb[3] = layer.ne[2] * layer.nb[2];
        layer.data = static_cast<uint8_t*>(layer.data) + home_ % stream->bank->each * layer.nb[2];
        run_kernel(commands, graph, index, layer, *node->src[2]);
    }

    void run_kernels(vk_context& commands, const ggml_cgraph* graph, int index, const ggml_expert_stream* stream) {
        ggml_tensor ids = {};
        ids.type = GGML_TYPE_I32;
        ids.buffer = slot_memory_.get();
        ids.ne[0] = route_.top_k;
        ids.ne[1] = route_.tokens;
        ids.ne[2] = ids.ne[3] = 1;
        ids.nb[0] = sizeof(int32_t);
        ids.nb[1] = route_.top_k * sizeof(int32_t);
        ids.nb[2] = ids.nb[3] = route_bytes();
        for (size_t nth = 0; nth < used_.size(); ++nth) {
            ids.data = static_cast<uint8_t*>(ggml_backend_buffer_get_base(ids.buffer)) + area(stage_, nth);
            run_kernel(commands, graph, index, stream->bank->bindings[used_[nth]], ids);
        }
    }

    // The first zeroes the rows of the others.
    void multiply_in_passes(vk_context& commands, const ggml_cgraph* graph, int index) {
        ggml_expert_stream* stream = ggml_expert_stream_of(graph->nodes[index]->src[0]);
        serve();
        const int passes = stream->call->passes(stream);
        for (int pass = 0; pass < passes; ++pass) {
            submit(commands, fence_);  // whatever reads these slots must be done
            wait_for_fence();
            stream->call->remap(stream, pass, passes == 1 ? stream->parts : stream->part + 1, slots_.data());
            note_bindings();
            fill(0, pass == 0);
            use_areas(commands, 0);
            ggml_vk_sync_buffers(ctx_, commands);
            run_kernels(commands, graph, index, stream);
        }
    }

    ggml_backend_vk_context* const ctx_;
    vk_device device_;
    const vk::Fence fence_;
    vk_buffer inbox_, mail_;  // from the GPU, and to it
    ggml_backend_buffer_ptr slot_memory_;
    std::vector<vk_buffer> outgrown_host_;
    std::vector<ggml_backend_buffer_ptr> outgrown_;

    ggml_expert_stream* stream_ = nullptr;
    ggml_expert_route route_ = {};
    std::vector<int32_t> slots_;  // of its ids, in the bank
    int bindings_ = 1;
    std::vector<int> used_;  // those of them that get a kernel
    int stage_ = 0;          // that is being recorded
    size_t area_bytes_ = 0;
    int32_t home_ = -1;  // the claimed layer's first slot, if it needs no hand-over
    bool served_ = true;
    int stages_ = 0, filled_ = 0;  // command buffers with their own slots, and those of them whose slots are written
};

}  // namespace

void ggml_vk_stream_mul_mat_id(ggml_backend_vk_context* ctx, vk_context& commands, const ggml_cgraph* graph,
                               int index) {
    Handover::of(ctx).multiply(commands, graph, index);
}

void ggml_vk_stream_choose(ggml_backend_vk_context* ctx, vk_context& commands, ggml_tensor* node) {
    Handover::of(ctx).choose(commands, node);
}

bool ggml_vk_stream_can_fuse(const ggml_tensor* node, ggml_op next) {
    const ggml_expert_stream* stream = node->op == GGML_OP_MUL_MAT_ID ? ggml_expert_stream_of(node->src[0]) : nullptr;
    return !stream || (next != GGML_OP_ADD_ID && !may_need_passes(node, stream));
}

bool ggml_vk_stream_holds_submit(const ggml_backend_vk_context* ctx) {
    return ctx->expert_handover && static_cast<const Handover*>(ctx->expert_handover.get())->holds_submit();
}
