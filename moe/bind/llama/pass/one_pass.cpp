#include "bind/llama/pass/one_pass.h"

#include "bind/llama/pass/batch_watch.h"
#include "include/graph_range.h"
#include "llama-context.h"
#include "llama-memory.h"
#include "llama-model.h"

namespace moe {

// The residual streams, the experts' input, a shared expert's result, the route and a table's rows.
uint64_t kept_bytes_per_token(const llama_model& model) {
    const llama_hparams& hparams = model.hparams;
    const uint64_t width = hparams.n_embd_inp() + uint64_t(std::max(1u, hparams.dsv4_hc_mult) + 1) * hparams.n_embd;
    const StreamedTable* table = model.moe_stream->table.get();
    return (width + 2 * hparams.n_expert) * sizeof(float) +
           (table ? std::max(1u, hparams.ple_n_heads) * table->bytes_per_kept_row() : 0);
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
    const auto& all = *mark_.micro_batches();
    const auto runs_whole = [&](const llama_ubatch& batch) { return stream_.fuses && batch.n_tokens == 1; };
    const size_t count = std::find_if(all.begin(), all.end(), runs_whole) - all.begin();
    if (count < 2) return;
    graphs_.resize(count);
    mark_.set();
    ahead_ = true;
    if ((scouting_ = bool(stream_.table))) run_round(process);
    scouting_ = false;
    for (; (first_round_ || !in_last_stage()) && !graphs_.empty() && failure_ == GGML_STATUS_SUCCESS; ++stage_)
        run_round(process);
    position_ = 0;
    ahead_ = false;
}

void OnePass::run_round(const hook::Process& process) {
    for (position_ = 0; staged() && failure_ == GGML_STATUS_SUCCESS; memory_.next())
        failure_ = process(memory_.get_ubatch());
    mark_.rewind();
    first_round_ = false;
}

int OnePass::tokens_from(size_t position) const {
    int tokens = 0;
    for (size_t i = position; i < graphs_.size(); ++i) tokens += int((*mark_.micro_batches())[i].n_tokens);
    return tokens;
}

void OnePass::allocated() {
    if (!staged() || failure_ != GGML_STATUS_SUCCESS) return;
    cuts_ = find_cuts(context_.get_sched());
    if (first_round_ && position_ == 0) plan();
    if (first_round_ && !can_join()) graphs_.resize(position_);
    moved_ = staged() && !graphs_[position_].keep_addresses(context_.get_sched()) && stream_.fuses;
}

void OnePass::plan() {
    const std::vector<int>& blocks = stream_.blocks;
    std::vector<Stop> stops;
    for (const auto& [block, cut] : cuts_) {
        const auto found = std::find(blocks.begin(), blocks.end(), block);
        if (found != blocks.end()) stops.push_back({int(found - blocks.begin()), cut != nullptr});
    }
    stages_ = plan_stages(stream_.live_shape(), stops, tokens_from(0), int(graphs_.size()),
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
    if ((kept_bytes_ += bytes) <= context_.n_batch() * kept_bytes_per_token(context_.get_model()) + 4 * MiB)
        return stages_.size() > 1;
    fall_back("this architecture keeps too much between layers for the whole of a batch");
    return false;
}

const ggml_tensor* OnePass::cut_before(size_t stage) const {
    if (stage == 0 || stage == stages_.size()) return nullptr;
    const auto found = cuts_.find(stream_.blocks[stages_[stage].first]);
    return found == cuts_.end() ? nullptr : found->second;
}

void OnePass::fall_back(const std::string& reason) {
    if (!stream_.fell_back.exchange(true)) log_line("a prompt reads its experts for every micro-batch: " + reason);
}

bool OnePass::admit(Streamer::Batch& batch, ggml_status& status) {
    status = failure_;
    if (failure_ != GGML_STATUS_SUCCESS || !staged()) return failure_ == GGML_STATUS_SUCCESS && !ahead_;
    if (scouting_) {
        stream_.table->read_ahead(ggml_backend_sched_order(context_.get_sched()));
        ++position_;
        return false;
    }
    const auto done = [&](size_t stages) { return int(batch.tokens * stages / stages_.size()); };
    batch.stage = Streamer::Staging{stages_[stage_], done(stage_ + 1) - done(stage_), tokens_from(position_ + 1),
                                    stage_ == 0 && position_ == 0 ? tokens_from(0) : 0};
    return true;
}

ggml_status OnePass::compute(const std::function<ggml_status()>& whole) {
    if (!staged()) return whole();
    if (moved_) {
        stream_.passes_are_off = true;
        throw Error(
            "a graph's tensors moved within one pass, which could change its result. From now on a prompt reads its "
            "experts for every micro-batch: send it again");
    }
    return graphs_[position_].run(context_.get_sched(), from(), to(), whole,
                                  stream_.workers ? stream_.workers->shelf(position_) : PausedGraph::Shelf());
}

void OnePass::finish(ggml_status status) {
    if (!staged()) return;
    failure_ = status;
    ++position_;
}

bool passes_once(const llama_context& context) {
    const ModelStream* stream = context.get_model().moe_stream.get();
    if (!stream || !stream->streamer()) return false;
    const Settings& settings = stream->options.settings;
    const StreamedWeights& weights = *stream->weights;
    const bool lacks_slots = weights.layout().slots() < weights.index().total_experts() ||
                             (stream->workers && stream->workers->lack_slots());
    const bool gains = lacks_slots && int64_t(context.n_ubatch()) > settings.max_batch;
    // A trace and a callback see whole graphs, and a pipeline has several in flight.
    const llama_cparams& params = context.get_cparams();
    return (settings.one_pass == OnePassMode::Always || (settings.one_pass == OnePassMode::On && gains)) &&
           settings.trace.empty() && !stream->passes_are_off && !params.cb_eval && !params.pipeline_parallel;
}

std::shared_ptr<void> hook::start_pass(llama_context& context, llama_memory_context_i& memory, uint32_t tokens,
                                       bool has_samplers, const Process& process) {
    const ModelStream* stream = context.get_model().moe_stream.get();
    if (!stream || !stream->streamer()) return nullptr;
    if (stream->table) stream->table->forget_rows();
    if (!start_workers(context).empty()) return nullptr;  // the batch will say why
    const ContextStream& own = ContextStream::of(context);
    const uint32_t first = std::min(context.n_ubatch(), own.watch ? own.watch->begin(tokens) : tokens);
    const bool forced = stream->options.settings.one_pass == OnePassMode::Always;
    // A backend sampler draws a number each time that a graph's inputs are set.
    if (tokens <= first || has_samplers || own.warming_up || !passes_once(context) || (own.decoding && !forced))
        return nullptr;
    const auto pass = std::make_shared<OnePass>(context, memory);
    pass->run_ahead(process);
    return pass;
}

void hook::graph_allocated(llama_context& context) {
    if (context.moe_stream && context.moe_stream->pass) context.moe_stream->pass->allocated();
}

}  // namespace moe
