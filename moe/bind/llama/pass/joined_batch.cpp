// Makes the parts of a joined batch look like batches of their own.
#include <algorithm>

#include "bind/llama/hidden_states.h"
#include "bind/llama/hooks.h"
#include "bind/llama/model_stream.h"
#include "bind/llama/pass/batch_watch.h"
#include "bind/upstream_size.h"
#include "llama-batch.h"
#include "llama-context.h"
#include "llama-model.h"

namespace moe {
namespace {

constexpr int kRowsAtOnce = 64;

std::vector<Rows> hidden_states(llama_context& context) {
    context.synchronize();
    context.output_reorder();
    const llama_hparams& hparams = context.get_model().hparams;
    std::vector<Rows> all = rows_on_devices(context);
    if (context.embd_nextn.has_data())
        all.push_back({hparams.n_embd_out() * sizeof(float), context.embd_nextn.data, nullptr});
    for (const auto& layer : context.embd_layer_inp) {
        if (layer.has_data()) all.push_back({hparams.n_embd * sizeof(float), layer.data, nullptr});
    }
    return all;
}

}  // namespace

int process_expected(llama_context& context, const ExpectedBatch& batch, const std::function<int()>& process) {
    BatchWatch watch(batch);
    const auto forget = [](llama_context* owner) {
        ContextStream::of(*owner).watch = nullptr;
        owner->balloc->moe_breaks.clear();
    };
    const std::unique_ptr<llama_context, decltype(forget)> watched(&context, forget);
    ContextStream::of(context).watch = &watch;
    for (const ExpectedBatch::Break& each : batch.breaks) context.balloc->moe_breaks.push_back(each.after);
    const int status = process();
    while (status == 0 && watch.offer_aside(context)) {
    }
    return watch.is_abandoned() ? -3 : status;
}

uint32_t hook::until_break(const std::vector<uint32_t>& breaks, uint32_t most, uint32_t taken) {
    const auto next = std::upper_bound(breaks.begin(), breaks.end(), taken);
    return next == breaks.end() ? most : std::min(most, *next - taken);
}

MOE_ASSERT_SIZE(llama_batch_allocr, 688, "hide_past_break() must hide the later tokens from all that a split reads");

std::shared_ptr<void> hook::hide_past_break(llama_batch_allocr& batch) {
    const auto next = std::upper_bound(batch.moe_breaks.begin(), batch.moe_breaks.end(), batch.n_used);
    if (next == batch.moe_breaks.end()) return nullptr;
    const auto show = [end = *next, places = batch.seq_set_map](llama_batch_allocr* hidden) {
        std::fill(hidden->used.begin() + end, hidden->used.end(), false);
        hidden->seq_set_map = places;
    };
    std::fill(batch.used.begin() + *next, batch.used.end(), true);
    for (auto& [sequences, places] : batch.seq_set_map)
        places.erase(std::lower_bound(places.begin(), places.end(), int32_t(*next)), places.end());
    return {&batch, show};
}

// Otherwise only the outputs have them.
bool can_move_hidden_states(const llama_context& context) {
    return !context.get_cparams().embeddings_nextn || !context.get_cparams().embeddings_nextn_masked;
}

void move_hidden_states(llama_context& context, int first, int count) {
    for (const Rows& rows : hidden_states(context)) {
        for (int done = 0; done < count; done += kRowsAtOnce)
            rows.set(done, rows.get(first + done, std::min(kRowsAtOnce, count - done)));
    }
}

std::shared_ptr<void> save_hidden_states(llama_context& context, int count) {
    return save_rows(hidden_states(context), count);
}

}  // namespace moe
