#include "bind/llama/pass/one_pass.h"

#include "bind/llama/memory_parts.h"
#include "bind/llama/pass/batch_watch.h"
#include "llama-context.h"
#include "llama-memory.h"
#include "llama-model.h"

namespace moe {
namespace {

constexpr uint64_t kSlack = 4 * MiB;
constexpr uint64_t kBytesPerNode = 640;  // of a graph's copy

// Two masks: a band as wide as the micro-batch, and for all its tokens one row and the cells of its columns.
uint64_t input_bytes_per_token(const llama_context& context) {
    return 4 * (context.n_ubatch() + 256) + 12 * uint64_t(context.n_ctx()) / context.n_ubatch();
}

// Upstream then reads from the graph's own tensors.
bool has_outputs(const llama_context& context) {
    const llama_cparams& params = context.get_cparams();
    const auto& taps = params.embeddings_layer_inp;
    return context.n_outputs > 0 || params.embeddings || params.embeddings_nextn ||
           std::count(taps.begin(), taps.end(), true);
}

}  // namespace

// A row more is for what later graphs add: embeddings as their input, or hidden states as an output.
void hook::graph_reserved(llama_context& context) {
    const llama_model& model = context.get_model();
    if (!model.moe_stream) return;
    const Outline outline(context.get_sched(), appended_tensors(context.get_memory()));
    const StreamedTable* table = model.moe_stream->table.get();
    ContextStream::of(context).live_per_token =
        outline.live_bytes() / std::min(context.n_ubatch(), context.n_ctx()) +
        std::max(model.hparams.n_embd_inp(), model.hparams.n_embd) * sizeof(float) +
        (table ? std::max(1u, model.hparams.ple_n_heads) * table->bytes_per_kept_row() : 0);
}

uint64_t live_bytes_per_token(const llama_context& context) {
    return context.moe_stream->live_per_token;
}

uint64_t kept_bytes_per_token(const llama_context& context) {
    const uint64_t nodes = ggml_graph_n_nodes(ggml_backend_sched_order(context.get_sched()));
    return live_bytes_per_token(context) + input_bytes_per_token(context) + nodes * kBytesPerNode / context.n_ubatch();
}

void note_rereading(ModelStream& stream, const std::string& reason) {
    stream.log_once("a prompt reads its experts for every micro-batch: " + reason);
}

OnePass::OnePass(llama_context& context, llama_memory_context_i& memory, hook::Process process)
    : context_(context),
      memory_(memory),
      stream_(*context.get_model().moe_stream),
      keep_(ContextStream::of(context).keep),
      process_(std::move(process)),
      appended_(appended_tensors(context.get_memory())),
      mark_(memory),
      ram_(stream_.streamer()->idle_memory(), IdleMemory::kRam) {
    ContextStream::of(context_).pass = this;
    if ((gave_up_ = !mark_.micro_batches())) note_rereading(stream_, "this architecture's memory cannot be rewound");
}

OnePass::~OnePass() {
    ContextStream::of(context_).pass = nullptr;
    keep_.end();
    if (graphs_.empty() || !mark_.overwrites() || (failure_ == GGML_STATUS_SUCCESS && !ahead_ && !staged())) return;
    for (const llama_ubatch& batch : *mark_.micro_batches()) {
        for (uint32_t i = 0; i < batch.n_seqs_unq; ++i) context_.get_memory()->seq_rm(batch.seq_id_unq[i], -1, -1);
    }
}

// On a back end that fuses by position, a single token's result could depend on where its graph is cut.
size_t OnePass::count_joining() const {
    const auto& all = *mark_.micro_batches();
    const auto runs_whole = [&](const llama_ubatch& batch) { return stream_.fuses && batch.n_tokens == 1; };
    return std::find_if(all.begin() + position_, all.end(), runs_whole) - (all.begin() + position_);
}

void OnePass::run_ahead() {
    if (ahead_ || staged() || gave_up_ || failure_ != GGML_STATUS_SUCCESS) return;
    const size_t count = count_joining();
    if (count > 0 && std::exchange(has_begun_, true) && micro_batch(position_ - 1).n_tokens == 1)
        stream_.log_once("a prompt takes a further pass: a micro-batch of a single token parts its batch");
    const BatchWatch* watch = watch_of(context_);
    if (count < (watch && watch->has_guests() ? 1 : 2)) return;

    live_room_ = context_.n_batch() * live_bytes_per_token(context_) + kSlack;
    input_room_ = context_.n_batch() * input_bytes_per_token(context_) + kSlack;
    keep_.begin(context_.get_sched(), live_room_ + input_room_, stream_.streamer()->stats());
    shelves_.assign(count, {});
    in_slots_.reset();
    graphs_.assign(count, PausedGraph(context_.get_sched(), keep_));
    first_ = position_;
    rewind_ = mark_.save();
    const auto outputs = context_.n_outputs;
    ahead_ = first_round_ = true;
    is_dense_ = false;
    if ((scouting_ = bool(stream_.table))) run_round();
    scouting_ = false;
    while (!graphs_.empty() && failure_ == GGML_STATUS_SUCCESS && (first_round_ || !stages_->is_last())) {
        run_round();
        if (!graphs_.empty() && failure_ == GGML_STATUS_SUCCESS) stages_->advance();
    }
    gave_up_ = graphs_.empty();
    context_.n_outputs = outputs;
    position_ = first_;
    ahead_ = false;
}

void OnePass::run_round() {
    const auto is_kept = [&](const PausedGraph& each) { return each.is_kept(buffers_); };
    position_ = first_;
    if (std::all_of(graphs_.begin(), graphs_.end(), is_kept)) {
        for (; staged() && failure_ == GGML_STATUS_SUCCESS; failure_ = run_kept(micro_batch(position_))) {
            if (BatchWatch* watch = watch_of(context_)) watch->offer_aside(context_);
            if (!is_kept(graph())) break;
        }
        if (!staged() || failure_ != GGML_STATUS_SUCCESS) return;
        for (size_t done = first_; done < position_; ++done) mark_.skip();
    }
    for (; staged() && failure_ == GGML_STATUS_SUCCESS; memory_.next()) failure_ = process_(memory_.get_ubatch());
    rewind_();
    first_round_ = false;
}

ggml_status OnePass::run_kept(const llama_ubatch& batch) {
    return hook::run_batch(context_, batch, context_.abort_callback, context_.abort_callback_data, [&] {
        return context_.graph_compute(ggml_backend_sched_order(context_.get_sched()), batch.n_tokens > 1);
    });
}

bool OnePass::run_again(const llama_ubatch& batch, ggml_status& status) {
    // With snapshots of a recurrent state, setting the inputs changes the memory's bookkeeping.
    if (!staged() || !graph().is_kept(buffers_) || context_.get_cparams().n_rs_seq > 0) return false;
    if (!ahead_ && has_outputs(context_)) return false;
    status = run_kept(batch);
    return true;
}

int OnePass::tokens_from(size_t position) const {
    int tokens = 0;
    for (; position < first_ + graphs_.size(); ++position) tokens += int(micro_batch(position).n_tokens);
    return tokens;
}

void OnePass::allocated() {
    buffers_.clear();
    if (!staged() || failure_ != GGML_STATUS_SUCCESS) return;
    // A worker is sent each range anew, which takes longer than building it.
    moved_ = !graph().allocated(ahead_ && !scouting_ && !stream_.workers, appended_) && stream_.fuses;
    buffers_ = graph().buffers();
    if (first_round_ && position_ == first_) plan();
    if (first_round_ && !can_join()) graphs_.erase(graphs_.begin() + (position_ - first_), graphs_.end());
}

void OnePass::plan() {
    const std::vector<int>& blocks = stream_.blocks;
    std::vector<Stop> stops;
    bool is_blind = bool(stream_.workers);
    for (const auto& [block, cut] : graph().outline().cuts()) {
        const auto found = std::find(blocks.begin(), blocks.end(), block);
        if (found != blocks.end()) stops.push_back({int(found - blocks.begin()), cut.node != nullptr});
        is_blind |= cut.node && !cut.is_routed;
    }
    const Stages::Cuts cuts = stream_.options.settings.one_pass == OnePassMode::Always ? Stages::Cuts::Everywhere
                              : is_blind                                               ? Stages::Cuts::Blind
                                                                                       : Stages::Cuts::ByRoutes;
    const Shape shape = stream_.live_shape();
    blindly_dense_ = is_blind && surely_dense(shape, tokens_from(first_));
    stages_.reset();
    if (!stops.empty()) stages_ = std::make_unique<Stages>(shape, stops, int(graphs_.size()), cuts);
    if (stages_ && stages_->possible() && !stages_->is_last()) {
        find_room();
        stages_ = std::make_unique<Stages>(stream_.live_shape(), stops, int(graphs_.size()), cuts);
    }
    if (!stages_ || !stages_->cramped_layers()) return;
    const std::string reason = "the slots cannot hold a layer's experts, or those of layers that share their state";
    note_rereading(stream_,
                   stages_->possible() ? format("in %d layers, ", stages_->cramped_layers()) + reason : reason);
}

// What is live on the first GPU stays there, as far as its slots can spare the room. The cache gives up RAM for the
// rest.
void OnePass::find_room() {
    ggml_backend_t backend = ggml_backend_sched_get_backend(context_.get_sched(), 0);
    const uint64_t tokens = tokens_from(first_), each = micro_batch(first_).n_tokens;
    const uint64_t there =
        graph().outline().live_bytes([&](const ggml_tensor* t) { return SlotShelf::suits(backend, t); });
    uint64_t most = 0;
    for (size_t i = 0; i < graphs_.size(); ++i) most = std::max<uint64_t>(most, micro_batch(first_ + i).n_tokens);
    if (!stream_.workers)
        in_slots_.emplace(*stream_.weights, backend, there * most / each,
                          std::min(live_room_, there * tokens / each + kSlack));
    const uint64_t in_ram = minus(tokens * kept_bytes_per_token(context_), in_slots_ ? in_slots_->room() : 0);
    ram_.claim(minus(in_ram + kKeptAlways / 2, kKeptAlways));
}

bool OnePass::can_join() {
    if (!stages_ || !stages_->possible() || stages_->is_last()) return false;
    for (const int layer : stages_->cuts()) {
        if (cut_before(layer).node) continue;
        note_rereading(stream_, "its micro-batches cannot be cut alike");
        return false;
    }
    const uint64_t bytes = graph().outline().live_bytes();
    const size_t number = position_ - first_;
    shelves_[number] = stream_.workers ? stream_.workers->shelf(number) : in_slots_->take(graph());
    if (bytes > live_room_)
        stream_.log_once("a prompt takes a further pass: this architecture keeps too much between layers");
    return bytes <= std::exchange(live_room_, minus(live_room_, bytes));
}

Outline::Cut OnePass::cut_before(int layer) {
    const auto& cuts = graph().outline().cuts();
    const auto found = cuts.find(stream_.blocks[layer]);
    return found == cuts.end() ? Outline::Cut() : found->second;
}

bool OnePass::admit(Streamer::Batch& batch, ggml_status& status) {
    status = failure_;
    if (failure_ != GGML_STATUS_SUCCESS || !staged()) return failure_ == GGML_STATUS_SUCCESS && !ahead_;
    if (scouting_) {
        stream_.table->read_ahead(ggml_backend_sched_order(context_.get_sched()));
        ++position_;
        return false;
    }
    if (blindly_dense_ || is_dense_) stages_->read_whole();
    const bool opens = stages_->is_first() && position_ == first_;
    batch.stage = Streamer::Staging{stages_->current(), stages_->share_of(batch.tokens), tokens_from(position_ + 1),
                                    opens ? tokens_from(first_) : 0};
    return true;
}

ggml_status OnePass::compute(const std::function<ggml_status()>& start,
                             const std::function<void(const ggml_tensor*, const ggml_tensor*)>& passed) {
    if (std::exchange(moved_, false)) {
        stream_.passes_are_off = true;
        throw Error(
            "a graph's tensors moved within one pass, which could change its result. From now on a prompt reads its "
            "experts for every micro-batch: send it again");
    }
    const auto in_scheduler = graph().bring_back();
    if (!graph().keep_inputs(input_room_))
        stream_.log_once("a prompt's graphs are built for every stage, which is slower: their inputs are too large");
    const Stage& stage = stages_->current();
    const Outline::Cut from = stages_->is_first() ? Outline::Cut() : cut_before(stage.first);
    const Outline::Cut to = stages_->is_last() ? graph().outline().end() : cut_before(stage.end);
    const ggml_status status = graph().run(from, to, start, shelves_[position_ - first_], !stream_.workers);
    if (status == GGML_STATUS_SUCCESS && to.node && !stream_.workers) {
        if (to.is_routed) foresee(to);
        is_dense_ = stream_.streamer()->is_dense();
    }
    passed(from.node, to.node);
    return status;
}

void OnePass::foresee(const Outline::Cut& cut) {
    const ggml_tensor* ids = graph().outline().ids_at(cut);
    const uint8_t* bytes = graph().route();
    Streamer& streamer = *stream_.streamer();
    if (bytes || ggml_is_empty(ids))
        streamer.foresee(stages_->current().end, bytes, ids->ne[0] * sizeof(int32_t), int(ids->ne[0]), int(ids->ne[1]));
}

void OnePass::finish(ggml_status status) {
    if (staged()) failure_ = status;
    ++position_;
}

}  // namespace moe
