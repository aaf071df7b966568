// The hand-over between a Vulkan graph and the expert cache. Compiled into the Vulkan backend.
//
// At a layer's first streamed node the commands so far are submitted, ending in a copy of the ids to
// the host. Recording goes on while the GPU runs them. Just before the next submission the host
// takes the ids, pins, waits for the drive and writes the slots. Nothing is ever submitted that
// waits for the host, so a stalled read leaves the GPU idle and cannot trip the driver's watchdog.
#include <utility>

#include "backends/passes.h"
#include "backends/vulkan/hooks.h"
#include "backends/vulkan/limits.h"
#include "ggml-cpp.h"

using moe::may_need_passes;

namespace {

constexpr int kMostDecodeTokens = 8;  // upstream's limit for its matrix-vector kernels
constexpr size_t kAlignment = moe::vulkan::kBindingAlignment;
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

    bool holds_submit() const { return !served_ && route_.tokens <= kMostDecodeTokens; }

    void choose(vk_context& commands, ggml_tensor* node) {
        ggml_expert_stream* stream = ggml_expert_stream_of(node);
        stream->call->claim(stream, node);
        home_ = -1;
        post(commands, stream, node, nullptr);
        const vk_subbuffer ids = ggml_vk_tensor_subbuffer(ctx_, node);
        commands->s->buffer->buf.copyBuffer(mail_->buffer, ids.buffer->buffer,
                                            {{area(kChosen), ids.offset, ggml_nbytes(node)}});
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

        // A layer that waits for the drive runs gate and up while down is still landing.
        const bool split =
            stages_ == 1 && filled_ == 0 && stream->part + 1 == stream->parts && stream->call->stalls(stream);
        if (split) ggml_vk_ctx_begin(device_, commands);
        if (split || stages_ == 0) open_stage(commands);
        run_kernel(commands, graph, index, stream);
    }

private:
    // Areas of the mail buffer, each as large as a route. The first two are mirrored on the device.
    enum Area { kEarlySlots, kLateSlots, kChosen, kAreas };

    size_t area(int which) const { return which * area_bytes_; }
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
        grow_host(mail_, area(kAreas));
        grow(slot_memory_, area(kChosen));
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
        stream_->call->route(stream_, &route_, mail<int32_t>(area(kChosen)));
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
            all_there = fill(stream_, filled_, 0, stream_->parts - (stages_ - filled_ - 1));
        }
    }

    // Points slots_ at the next area, which the host fills before these commands run.
    void open_stage(vk_context& commands) {
        use_area(commands, stages_++);
        hold(commands);
    }

    void use_area(vk_context& commands, int which) {
        slots_.type = GGML_TYPE_I32;
        slots_.buffer = slot_memory_.get();
        slots_.data = static_cast<uint8_t*>(ggml_backend_buffer_get_base(slots_.buffer)) + area(which);
        slots_.ne[0] = route_.top_k;
        slots_.ne[1] = route_.tokens;
        slots_.ne[2] = slots_.ne[3] = 1;
        slots_.nb[0] = sizeof(int32_t);
        slots_.nb[1] = route_.top_k * sizeof(int32_t);
        slots_.nb[2] = slots_.nb[3] = route_bytes();
        if (ggml_vk_memory_of(&slots_)->ptr) return;
        ggml_vk_buffer_copy_async(commands, ggml_vk_memory_of(&slots_), area(which), mail_, area(which), route_bytes());
        ggml_vk_sync_buffers(ctx_, commands);
    }

    bool fill(ggml_expert_stream* stream, int which, int pass, int parts) {
        const bool all_there = stream->call->remap(stream, pass, parts, mail<int32_t>(area(which)));
        if (auto* mapped = static_cast<uint8_t*>(ggml_vk_memory_of(&slots_)->ptr))
            memcpy(mapped + area(which), mail<void>(area(which)), route_bytes());
        return all_there;
    }

    // The node's own ids, on the part of the bank that is its layer.
    void multiply_at_home(vk_context& commands, const ggml_cgraph* graph, int index, const ggml_expert_stream* stream) {
        ggml_tensor* node = graph->nodes[index];
        ggml_tensor layer = *stream->bank;
        layer.ne[2] = node->src[0]->ne[2];
        layer.nb[3] = layer.ne[2] * layer.nb[2];
        layer.data = static_cast<uint8_t*>(layer.data) + home_ * layer.nb[2];
        ggml_tensor* weights = std::exchange(node->src[0], &layer);
        ggml_vk_mul_mat_id(ctx_, commands, graph, index);
        node->src[0] = weights;
    }

    // Upstream's kernel, with the bank for the weights and the slots for the ids.
    void run_kernel(vk_context& commands, const ggml_cgraph* graph, int index, ggml_expert_stream* stream) {
        ggml_tensor* node = graph->nodes[index];
        ggml_tensor* weights = std::exchange(node->src[0], stream->bank);
        ggml_tensor* ids = std::exchange(node->src[2], &slots_);
        ggml_vk_mul_mat_id(ctx_, commands, graph, index);
        node->src[0] = weights;
        node->src[2] = ids;
    }

    // The kernel zeroes the rows of other passes, so later passes go to scratch and their own rows are copied over.
    void multiply_in_passes(vk_context& commands, const ggml_cgraph* graph, int index) {
        ggml_tensor* node = graph->nodes[index];
        ggml_expert_stream* stream = ggml_expert_stream_of(node->src[0]);
        serve();
        const int passes = stream->call->passes(stream);
        for (int pass = 0; pass < passes; ++pass) {
            submit(commands, fence_);  // whatever reads these slots must be done
            wait_for_fence();
            use_area(commands, kEarlySlots);
            fill(stream, kEarlySlots, pass, passes == 1 ? stream->parts : stream->part + 1);
            ggml_vk_sync_buffers(ctx_, commands);
            if (pass == 0) {
                run_kernel(commands, graph, index, stream);
                continue;
            }
            grow(scratch_, ggml_nbytes(node));
            const ggml_tensor result = *node;
            node->buffer = scratch_.get();
            node->data = ggml_backend_buffer_get_base(node->buffer);
            run_kernel(commands, graph, index, stream);
            const vk::Buffer from = ggml_vk_memory_of(node)->buffer;
            *node = result;
            copy_rows(commands, from, node);
        }
    }

    void copy_rows(vk_context& commands, vk::Buffer from, const ggml_tensor* node) {
        const vk_subbuffer to = ggml_vk_tensor_subbuffer(ctx_, node);
        const int32_t* slots = mail<int32_t>(area(kEarlySlots));
        rows_.clear();
        for (size_t row = 0; row < size_t(ggml_nrows(node)); ++row) {
            if (slots[row] >= 0) rows_.emplace_back(row * node->nb[1], to.offset + row * node->nb[1], node->nb[1]);
        }
        ggml_vk_sync_buffers(ctx_, commands);
        if (!rows_.empty()) commands->s->buffer->buf.copyBuffer(from, to.buffer->buffer, rows_);
    }

    ggml_backend_vk_context* const ctx_;
    vk_device device_;
    const vk::Fence fence_;
    vk_buffer inbox_, mail_;  // from the GPU, and to it
    ggml_backend_buffer_ptr slot_memory_, scratch_;
    std::vector<vk_buffer> outgrown_host_;
    std::vector<ggml_backend_buffer_ptr> outgrown_;
    std::vector<vk::BufferCopy> rows_;

    ggml_expert_stream* stream_ = nullptr;
    ggml_expert_route route_ = {};
    ggml_tensor slots_ = {};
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
