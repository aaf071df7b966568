#include "bind/llama/aside/aside.h"

#include <utility>

#include "bind/llama/aside/guest_memory.h"
#include "bind/llama/calls.h"
#include "bind/llama/hidden_states.h"
#include "bind/llama/memory_parts.h"
#include "bind/llama/model_stream.h"
#include "bind/upstream_size.h"
#include "include/graph_range.h"
#include "llama-model.h"

namespace moe {
namespace {

// Gives each of some variables another value, for as long as it lives.
class Replaced {
public:
    template <class Value>
    void with(Value& variable, std::common_type_t<Value> value) {
        const auto before = std::make_shared<Value>(std::exchange(variable, std::move(value)));
        restorers_.emplace_back(nullptr, [&variable, before](void*) { variable = std::move(*before); });
    }
    template <class... Values>
    void with_empty(Values&... variables) {
        (with(variables, Values()), ...);
    }

private:
    std::vector<std::shared_ptr<void>> restorers_;
};

MOE_ASSERT_SIZE(llama_context, 1312, "replace_batch() must replace all that decode() keeps between micro-batches");

// What llama_context::decode() keeps in the context from one micro-batch to the next.
void replace_batch(llama_context& context, Replaced& replaced) {
    const llama_batch_allocr& batch = *context.balloc;
    replaced.with(context.balloc, std::make_unique<llama_batch_allocr>(batch.n_pos_per_embd, batch.allow_mixed));
    replaced.with(context.embd_layer_inp, decltype(context.embd_layer_inp)(context.embd_layer_inp.size()));
    replaced.with_empty(context.buf_output, context.logits, context.embd, context.embd_nextn, context.embd_seq,
                        context.n_outputs, context.output_ids, context.output_swaps, context.embd_batch_idxs);
    // A draft's hidden states have a row for each token of this.
    replaced.with(context.cparams.n_batch,
                  std::min(context.n_batch(), kMostGuestPrompt + context.cparams.n_outputs_max));
    ContextStream& own = ContextStream::of(context);
    replaced.with_empty(own.watch, own.pass, own.decoding);
}

void run_guests(llama_context& context, GuestMemory* memory, const std::function<void()>& guests) {
    Replaced replaced;
    replace_batch(context, replaced);
    if (ModelStream* stream = context.get_model().moe_stream.get()) replaced.with(stream->is_aside, true);
    const auto rows = save_rows(rows_on_devices(context), int(context.n_batch()));
    if (memory) memory->to_guests();
    std::exception_ptr failure;
    try {
        guests();
    } catch (...) {
        failure = std::current_exception();
    }
    ggml_backend_sched_synchronize(context.get_sched());
    if (memory) memory->to_hosts();
    if (failure) std::rethrow_exception(failure);
}

}  // namespace

bool step_aside(llama_context& context, GuestMemory* memory, const std::function<void()>& guests) {
    ggml_backend_sched_synchronize(context.get_sched());
    std::exception_ptr failure;
    std::function<void()> attempt = [&] {
        context.gf_res_prev_active = nullptr;  // neither side may reuse the other's graph
        try {
            run_guests(context, memory, guests);
        } catch (...) {
            failure = std::current_exception();
        }
        context.gf_res_prev_active = nullptr;
    };
    const auto call = [](void* function) { (*static_cast<std::function<void()>*>(function))(); };
    const bool buffers_stayed = ggml_backend_sched_apart(context.get_sched(), call, &attempt);
    if (failure) std::rethrow_exception(failure);
    return buffers_stayed;
}

// Setting a backend sampler replaces the scheduler.
bool can_step_aside(llama_context& context) {
    return can_rewind(context.get_memory()) && context.get_cparams().causal_attn && context.sampling.samplers.empty();
}

}  // namespace moe
