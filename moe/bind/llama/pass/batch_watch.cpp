#include "bind/llama/pass/batch_watch.h"

#include <algorithm>

#include "bind/llama/aside/aside.h"
#include "bind/llama/pass/one_pass.h"
#include "llama-batch.h"
#include "llama-context.h"
#include "llama-memory.h"

namespace moe {

BatchWatch* watch_of(const llama_context& context) {
    return context.moe_stream ? context.moe_stream->watch : nullptr;
}

std::shared_ptr<void> BatchWatch::begin(llama_context& context, llama_memory_context_i& memory, uint32_t tokens) {
    tokens_ = tokens;
    if (!batch_.guests) return nullptr;
    ggml_backend_sched_synchronize(context.get_sched());
    guest_memory_.emplace(memory);
    return {nullptr, [this, &context](void*) {
                ggml_backend_sched_synchronize(context.get_sched());
                guest_memory_->finish();
                guest_memory_.reset();
            }};
}

bool BatchWatch::offer_aside(llama_context& context) {
    const double share = guest_memory_ ? std::min(done_, tokens_ - 1) / double(tokens_) : 1;
    if (!batch_.guests || abandoned_ || !batch_.guests->wanted(share)) return false;
    const bool buffers_stayed =
        step_aside(context, guest_memory_ ? &*guest_memory_ : nullptr, [this] { abandoned_ = !batch_.guests->run(); });
    if (OnePass* pass = ContextStream::of(context).pass; pass && !buffers_stayed) pass->forget_buffers();
    return true;
}

void BatchWatch::passed(llama_context& context, const llama_ubatch& batch, const ggml_tensor* from,
                        const ggml_tensor* to, int tokens) {
    if ((done_ += tokens) < tokens_ && batch_.progress) batch_.progress(double(done_) / tokens_);
    const auto [end, is_new] = ends_.try_emplace(batch.data->batch_idxs.front(), seen_ + batch.n_tokens);
    if (is_new) seen_ = end->second;
    const auto here = std::find_if(batch_.breaks.begin(), batch_.breaks.end(),
                                   [after = end->second](const auto& each) { return each.after == after; });
    if (here == batch_.breaks.end()) return;

    ggml_backend_sched_synchronize(context.get_sched());
    for (const auto& [sequence, room] : here->checkpoints) {
        Checkpoint& checkpoint = checkpoints_[{here->after, sequence}];
        if (!checkpoint.body) {
            checkpoint = take(context, sequence, room);
            continue;
        }
        const auto written = written_between(context.get_sched(), from, to);
        const Pieces& all = checkpoint.pieces;
        Pieces changed;
        for (size_t i = 0; i < all.tensors.size(); ++i) {
            if (written.count(root_of(all.tensors[i])))
                changed.add(all.tensors[i], all.offsets[i], all.sizes[i], all.places[i]);
        }
        changed.get(checkpoint.body);
    }
}

BatchWatch::Checkpoint BatchWatch::take(llama_context& context, llama_seq_id sequence,
                                        const ExpectedBatch::Checkpoint& room) {
    constexpr llama_state_seq_flags kPartial = LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY;
    const llama_memory_i& memory = *context.get_memory();
    const size_t size = context.state_seq_get_size(sequence, kPartial);
    uint8_t* const bytes = room(size, memory.seq_pos_min(sequence), memory.seq_pos_max(sequence));
    if (context.state_seq_get_data(sequence, bytes, size, kPartial) != size) throw Error("cannot take a checkpoint");
    PieceWriter body;
    memory.state_write(body, sequence, kPartial);
    return {bytes + size - body.n_bytes(), std::move(body.pieces)};
}

}  // namespace moe
