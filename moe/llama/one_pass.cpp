#include "llama/one_pass.h"

#include "llama-context.h"
#include "llama-memory.h"
#include "llama-model.h"

namespace moe {

// The residual streams, the experts' input, a shared expert's result and the route.
uint64_t most_kept_bytes(const llama_model& model, uint64_t tokens) {
    const llama_hparams& hparams = model.hparams;
    const uint64_t width = hparams.n_embd_inp() + uint64_t(std::max(1u, hparams.dsv4_hc_mult) + 1) * hparams.n_embd;
    return tokens * (width + 2 * hparams.n_expert) * sizeof(float) + 4 * MiB;
}

OnePass::OnePass(llama_context& context, llama_memory_context_i& memory)
    : context_(context), memory_(memory), stream_(*context.get_model().moe_stream), mark_(memory) {
    ContextStream::of(context_).pass = this;
}

OnePass::~OnePass() {
    ContextStream::of(context_).pass = nullptr;
    if (graphs_.empty() || !mark_.overwrites() || (failure_ == GGML_STATUS_SUCCESS && !ahead_ && !staged())) return;
    for (const llama_ubatch& batch : *mark_.micro_batches()) {
        for (uint32_t i = 0; i < batch.n_seqs_unq; ++i) context_.get_memory()->seq_rm(batch.seq_id_unq[i], -1, -1);
    }
}

void OnePass::run_ahead(const hook::Process& process) {
    if (!mark_.micro_batches()) return fall_back("this architecture's memory cannot be rewound");
    // Vulkan fuses a single token's graph by how far into it a node lies.
    const auto& all = *mark_.micro_batches();
    const size_t count = std::find_if(all.begin(), all.end(), [](auto& u) { return u.n_tokens == 1; }) - all.begin();
    if (count < 2) return;
    graphs_.resize(count);
    mark_.set();
    ahead_ = true;
    do {
        for (position_ = 0; staged() && failure_ == GGML_STATUS_SUCCESS; memory_.next()) {
            failure_ = process(memory_.get_ubatch());
        }
        mark_.rewind();
        ++stage_;
    } while (!in_last_stage() && !graphs_.empty() && failure_ == GGML_STATUS_SUCCESS);
    position_ = 0;
    ahead_ = false;
}

void OnePass::allocated() {
    if (!staged() || failure_ != GGML_STATUS_SUCCESS) return;
    cuts_ = find_cuts(context_.get_sched());
    if (stage_ == 0 && position_ == 0) plan();
    if (stage_ == 0 && !can_join()) graphs_.resize(position_);
    if (staged()) graphs_[position_].keep_addresses(context_.get_sched());
}

void OnePass::plan() {
    const Index& index = stream_.weights->index();
    std::vector<Stop> stops;
    for (const auto& [block, cut] : cuts_) {
        if (index.layer_of_block(block) >= 0) stops.push_back({index.layer_of_block(block), cut != nullptr});
    }
    int tokens = 0;
    for (size_t i = 0; i < graphs_.size(); ++i) tokens += int((*mark_.micro_batches())[i].n_tokens);
    stages_ = plan_stages(stream_.weights->layout().shape(index), stops, tokens, int(graphs_.size()),
                          stream_.options.settings.one_pass == OnePassMode::Always);
    if (stages_.empty())
        fall_back("the slots cannot hold a layer's experts, or those of layers that share their state");
}

bool OnePass::can_join() {
    uint64_t bytes = 0;
    for (size_t stage = 1; stage < stages_.size(); ++stage) {
        if (!cut_before(stage)) return false;
        // What is live at a cut varies little, and grows with depth if at all.
        if (stage == 1 || stage + 2 >= stages_.size())
            bytes = std::max(bytes, live_bytes(context_.get_sched(), cut_before(stage)));
    }
    if ((kept_bytes_ += bytes) <= most_kept_bytes(context_.get_model(), context_.n_batch())) return stages_.size() > 1;
    fall_back("this architecture keeps too much between layers for the whole of a batch");
    return false;
}

const ggml_tensor* OnePass::cut_before(size_t stage) const {
    if (stage == 0 || stage == stages_.size()) return nullptr;
    const auto found = cuts_.find(stream_.weights->index().layers[stages_[stage].first].block);
    return found == cuts_.end() ? nullptr : found->second;
}

void OnePass::fall_back(const std::string& reason) {
    if (!stream_.fell_back.exchange(true)) log_line("a prompt reads its experts for every micro-batch: " + reason);
}

bool OnePass::admit(Streamer::Batch& batch, ggml_status& status) {
    status = failure_;
    if (failure_ != GGML_STATUS_SUCCESS || !staged()) return failure_ == GGML_STATUS_SUCCESS && !ahead_;
    const auto done = [&](size_t stages) { return int(batch.tokens * stages / stages_.size()); };
    batch.stage = Streamer::Staging{stages_[stage_], done(stage_ + 1) - done(stage_)};
    return true;
}

ggml_status OnePass::compute(const std::function<ggml_status()>& whole) {
    if (!staged()) return whole();
    return graphs_[position_].run(context_.get_sched(), cut_before(stage_), cut_before(stage_ + 1), whole);
}

void OnePass::finish(ggml_status status) {
    if (!staged()) return;
    failure_ = status;
    ++position_;
}

std::shared_ptr<void> hook::start_pass(llama_context& context, llama_memory_context_i& memory, uint32_t tokens,
                                       const Process& process) {
    const ModelStream* stream = context.get_model().moe_stream.get();
    if (!stream || !stream->streamer() || tokens <= context.n_ubatch() || is_warming_up()) return nullptr;
    const Settings& settings = stream->options.settings;
    const StreamedWeights& weights = *stream->weights;
    const bool gains = weights.layout().slots() < weights.index().total_experts() &&
                       int64_t(context.n_ubatch()) > settings.max_batch && !ContextStream::of(context).decoding;
    if (settings.one_pass == OnePassMode::Off || (settings.one_pass == OnePassMode::On && !gains)) return nullptr;
    // A trace and a callback see whole graphs, and a pipeline has several in flight.
    const llama_cparams& params = context.get_cparams();
    if (!settings.trace.empty() || params.cb_eval || params.pipeline_parallel) return nullptr;
    const auto pass = std::make_shared<OnePass>(context, memory);
    pass->run_ahead(process);
    return pass;
}

void hook::graph_allocated(llama_context& context) {
    if (context.moe_stream && context.moe_stream->pass) context.moe_stream->pass->allocated();
}

}  // namespace moe
