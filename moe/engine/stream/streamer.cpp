#include "engine/stream/streamer.h"

#include <cstring>

namespace moe {
namespace {

// Beside ggml's threads the predictor takes a core from one of them. Beside a GPU it has cores to spare.
double share_of_cores(const Layout& layout) {
    const bool host = std::any_of(layout.banks.begin(), layout.banks.end(), [](auto& b) { return b.placement.host; });
    return host ? 0.5 : 0.05;
}

}  // namespace

Streamer::Streamer(Environment& environment, Settings settings, Index index, Layout layout, Stores stores,
                   std::vector<Mirror> mirrors, Log log)
    : environment_(environment),
      settings_(std::move(settings)),
      index_(std::move(index)),
      layout_(std::move(layout)),
      stats_(index_.layers.size()),
      trace_(settings_.trace.empty() ? nullptr
                                     : std::make_unique<TraceWriter>(environment, settings_.trace, index_, log)),
      supply_(environment, index_, layout_, std::move(stores), settings_, std::move(mirrors), stats_, log),
      cache_(layout_.shape(index_), make_policy(settings_.policy, layout_.shape(index_)), supply_, stats_,
             settings_.cpu_share),
      prefetcher_(environment, index_, settings_, cache_, stats_, share_of_cores(layout_), tracing_observer(), log),
      sweep_(index_, cache_),
      substitution_(settings_.subst_rule, settings_.subst),
      zeros_(index_.largest_part()),
      impatient_([this](uint64_t waited) {
          return failed_ ||
                 (std::this_thread::get_id() == batch_thread_ && batch_.cancelled && batch_.cancelled(waited));
      }),
      slot_of_expert_(index_.experts, kNoSlot),
      at_hand_(index_.experts),
      stalls_(index_.layers.size()) {
    if (settings_.elastic) {
        const uint64_t reserve = settings_.reserve_bytes ? settings_.reserve_bytes : environment.memory().reserve();
        lender_.emplace(environment, layout_, cache_, batch_mutex_, reserve, stats_, log);
    }
    idle_memory_.emplace(layout_, settings_.idle, cache_, lender_ ? &*lender_ : nullptr, batch_mutex_, log);
    caretaker_.emplace(environment, index_, settings_.warm, cache_, log);
}

Prefetcher::Observer Streamer::tracing_observer() {
    static_assert(TraceWriter::kDepths == Prefetcher::kObservedDepths);
    if (!trace_) return {};
    return [this](auto&&... guesses) { trace_->predicted(guesses...); };
}

void Streamer::fail(const std::string& message) {
    const std::lock_guard lock(error_mutex_);
    if (!failed_.exchange(true)) error_ = message;
}

void Streamer::begin_batch(Batch batch) noexcept {
    batch_mutex_.lock();
    batch_ = std::move(batch);
    batch_thread_ = std::this_thread::get_id();
    batch_start_ = environment_.now_ns();
    remap_before_ = stats_.remap_ns;
    handovers_before_ = stats_.handovers;
    visit_.prompt = (batch_.tokens > settings_.max_batch && !batch_.decode) || batch_.stage;
    if (batch_.stage && batch_.stage->opens) opening_ = batch_.stage->opens;
    if (sweeps() && (!batch_.stage || batch_.stage->opens)) sweep_.begin_prompt();
    failed_ = false;
    attempt([&] {
        for (const SharedFile& shard : index_.shards) {
            if (!shard->unchanged()) throw Error(describe_change(*shard));
        }
        for (const BankStore& store : supply_.stores()) {
            if (store.bus) store.bus->wait(0);  // throws if the device has failed
        }
        if (!batch_.guest) enter(batch_.stage ? batch_.stage->stage : Stage());
        if (trace_) trace_->begin_batch(batch_.tokens, visit_.prompt);
        if (!visit_.prompt && !batch_.dry) prefetcher_.begin_decode_batch(batch_.token_ids, batch_.tokens);
    });
}

void Streamer::enter(Stage stage) {
    if (std::exchange(stage_, stage) == stage) return;
    cache_.stage(stage.first, stage.ahead);
    if (settings_.overlap) sweep_.enter(stage.first, stage.end, stage.read_until);
}

std::string Streamer::end_batch() {
    const std::lock_guard held(batch_mutex_, std::adopt_lock);
    untold_.reset();
    if (!shared_.empty()) finish_cpu_share();
    lease_ = &no_lease_;
    looked_ahead_ = true;
    if (failed_) enter({});
    cache_.release(failed_ || visit_.prompt);
    if (std::exchange(foresaw_, false) && settings_.overlap) attempt([&] { sweep_.read_named(); });
    if (!failed_ && !batch_.dry) {
        const uint64_t elapsed = environment_.now_ns() - batch_start_;
        stats_.between_ns += minus(elapsed, stats_.remap_ns - remap_before_);
        (visit_.prompt ? stats_.prompt_tokens : stats_.decode_tokens) +=
            batch_.stage ? batch_.stage->tokens : batch_.tokens;
        if (batch_.stage) stats_.one_pass_tokens += batch_.stage->tokens;
        if (!visit_.prompt && !index_.layers.empty()) prefetcher_.end_decode_batch(elapsed);
        if (trace_) trace_->end_batch();
        caretaker_->after_batch();
    }
    if (lender_) lender_->between_batches();
    return std::exchange(error_, "");
}

int Streamer::home(int layer) {
    Slot first = kNoSlot;
    if (!trace_ && !batch_.dry) attempt([&] { first = cache_.whole_layer(layer); });
    const Bank& bank = layout_.bank(layer);
    const auto bindable = [&](const Part& part) { return part.tensor.bytes % bank.placement.binding_alignment == 0; };
    const std::vector<Part>& parts = index_.layers[layer].parts;
    if (first == kNoSlot || !std::all_of(parts.begin(), parts.end(), bindable)) return -1;
    first -= bank.first_slot;
    return first % bank.binding_slots + index_.layers[layer].experts <= bank.binding_slots ? first : -1;
}

// Only one token's distinct experts can be counted without seeing them.
int Streamer::skip_route(int layer, int top_k) {
    const int first = home(layer);
    if (first >= 0) stats_.hits += top_k;
    return first;
}

void Streamer::copy_ids(int layer, const void* ids, size_t stride, int top_k, int tokens) {
    ids_.resize(size_t(top_k) * tokens);
    for (int token = 0; token < tokens; ++token) {
        memcpy(&ids_[token * top_k], static_cast<const char*>(ids) + token * stride, top_k * sizeof(int32_t));
    }
    for (int32_t id : ids_) {
        if (id < -1 || id >= index_.layers[layer].experts)
            fail(format("layer %d was routed to expert %d, which it lacks", layer, id));
    }
}

void Streamer::route(int layer, const void* ids, size_t stride, int top_k, int tokens, Input input, bool cpu_helps) {
    const Stopwatch stopwatch(environment_, stats_.remap_ns);
    copy_ids(layer, ids, stride, top_k, tokens);
    take_route(layer, top_k, tokens, input, cpu_helps);
}

void Streamer::foresee(int layer, const void* ids, size_t stride, int top_k, int tokens) {
    const Stopwatch stopwatch(environment_, stats_.remap_ns);
    copy_ids(layer, ids, stride, top_k, tokens);
    attempt([&] {
        sweep_.note({layer, ids_.data(), top_k, tokens, true}, batch_.stage->later == 0);
        foresaw_ = true;
    });
}

void Streamer::choose(int layer, Substitution::Scores scores, int top_k, int tokens, Input input, int32_t* chosen,
                      bool cpu_helps) {
    const Stopwatch stopwatch(environment_, stats_.remap_ns);
    const int experts = index_.layers[layer].experts;
    cache_.survey(layer, prospects_);
    for (int expert = 0; expert < experts; ++expert)
        at_hand_[expert] = batch_.dry || prospects_[expert].whereabouts == Cache::Whereabouts::Slot;
    ids_.resize(size_t(top_k) * tokens);
    for (int token = 0; token < tokens; ++token, scores.selection += experts, scores.probability += experts) {
        stats_.substituted += substitution_.choose(scores, experts, top_k, at_hand_.data(), &ids_[token * top_k]);
    }
    std::copy(ids_.begin(), ids_.end(), chosen);
    take_route(layer, top_k, tokens, input, cpu_helps);
}

void Streamer::take_route(int layer, int top_k, int tokens, Input input, bool cpu_helps) {
    visit_ = {layer, ids_.data(), top_k, tokens, visit_.prompt};
    visit_.cpu_helps = cpu_helps && !visit_.prompt && !batch_.dry && settings_.overlap;
    if (batch_.stage) visit_.pass = Visit::Pass{std::exchange(opening_, 0), batch_.stage->later};
    lease_ = &no_lease_;
    passes_ = 1;
    looked_ahead_ = batch_.dry;
    if (batch_.dry) return;
    attempt([&] {
        if (visit_.prompt && batch_.ending && *batch_.ending) throw Error("the program is ending");
        ++stats_.handovers;
        stalls_[layer] <<= 1;
        if (sweeps()) sweep_.note(visit_, false);
        passes_ = cache_.route(visit_, impatient_);
        if (trace_) trace_->routed(visit_);
        untold_ = input;
    });
    if (!visit_.cpu_helps) tell_prefetcher();
}

// Waking it takes as long as starting the CPU and the bus does, so those go first.
void Streamer::tell_prefetcher() {
    if (const std::optional<Input> input = std::exchange(untold_, {}))
        attempt([&] { prefetcher_.routed(visit_, input->values, input->values ? input->count : 0, impatient_); });
}

void Streamer::look_ahead() {
    if (std::exchange(looked_ahead_, true)) return;
    const Stopwatch stopwatch(environment_, stats_.remap_ns);
    attempt([&] {
        if (cache_.catch_up()) caretaker_->write_back();
        if (sweeps() && settings_.overlap && !batch_.stage) sweep_.after(visit_);
    });
}

const int32_t* Streamer::pin(int pass, Parts parts) {
    lease_ = &no_lease_;
    attempt([&] {
        const Stopwatch stopwatch(environment_, stats_.remap_ns);
        if (!batch_.dry) lease_ = &cache_.acquire(pass, parts, impatient_);
        cache_.send();
    });
    if (!settings_.overlap) wait_for_parts(parts.first, passes_ == 1 ? supply_.parts(visit_.layer) : parts.end);
    if (lease_ == &no_lease_) std::fill(ids_.begin(), ids_.end(), -1);
    return ids_.data();
}

// Bytes that are not the expert's could make NaNs, which would outlive the failed batch in the KV cache.
const uint8_t* Streamer::wait(int position, int part) {
    const Slot slot = lease_->slots[position];
    // Threads wait together, so one of them keeps the time.
    const bool timed = !cache_.arrived(slot, part) && std::this_thread::get_id() == batch_thread_;
    const uint64_t start = timed ? environment_.now_ns() : 0;
    const uint8_t* data = zeros_.data();
    attempt([&] { data = cache_.wait(slot, part, impatient_); });
    if (timed) {
        const uint64_t waited = environment_.now_ns() - start;
        stats_.wait_ns += waited;
        stats_.remap_ns += waited;
        stalls_[visit_.layer] |= 1;
    }
    return data;
}

void Streamer::wait_for_parts(int part, int parts) {
    for (int each = passes_ == 1 ? 0 : part; each < parts; ++each) {
        for (size_t position = 0; position < lease_->slots.size(); ++position) wait(int(position), each);
    }
}

bool Streamer::arrived(int part) const {
    return std::all_of(lease_->slots.begin(), lease_->slots.end(),
                       [&](Slot slot) { return cache_.arrived(slot, part); });
}

bool Streamer::remap(int pass, int part, int parts, int32_t* slots) {
    pin(pass, {part, parts});
    if (parts == 0) return write_slots(part, slots), false;
    if (!arrived(parts - 1) || visit_.prompt) {  // free while we wait
        tell_prefetcher();
        look_ahead();
    }
    wait_for_parts(part, parts);

    const Stopwatch stopwatch(environment_, stats_.remap_ns);
    const bool all_there = arrived(supply_.parts(visit_.layer) - 1);
    const uint64_t copy_wait_before = stats_.copy_wait_ns;
    if (lease_ != &no_lease_)
        attempt([&] {
            cache_.flush();
            cache_.await_sent({part, parts});
        });
    stats_.wait_ns += stats_.copy_wait_ns - copy_wait_before;
    write_slots(part, slots);
    return all_there;
}

void Streamer::write_slots(int part, int32_t* slots) {
    const int first_slot = layout_.bank(visit_.layer).first_slot;
    for (size_t i = 0; i < lease_->experts.size() && !failed_; ++i)
        slot_of_expert_[lease_->experts[i]] = lease_->slots[i] - first_slot;
    for (const Lease::InRam& each : lease_->in_ram) {
        if (part >= each.first_sent && !failed_) slot_of_expert_[each.expert] = each.slot - first_slot;
    }
    for (int32_t id : ids_) *slots++ = id < 0 ? kNoSlot : slot_of_expert_[id];
    for (int32_t expert : lease_->experts) slot_of_expert_[expert] = kNoSlot;
    for (const Lease::InRam& each : lease_->in_ram) slot_of_expert_[each.expert] = kNoSlot;
}

bool Streamer::wait_for(const std::function<void(const Impatience&)>& reads) {
    const Stopwatch remapping(environment_, stats_.remap_ns), waiting(environment_, stats_.wait_ns);
    if (!batch_.dry) attempt([&] { reads(impatient_); });
    return !batch_.dry && !failed_;
}

// The pause lets whoever polls for health see it before the drive gets busy.
void Streamer::ready() {
    caretaker_->allow_reads(kSecond);
}

std::string Streamer::trace_error() {
    const std::lock_guard held(batch_mutex_);
    return trace_ ? trace_->error() : "";
}

Report Streamer::report() const {
    Report report = describe(index_, layout_, settings_, cache_, stats_);
    report.idle_bytes = idle_memory_->bytes();
    for (int bank = 0; bank < int(layout_.banks.size()); ++bank) {
        const int claimed = layout_.banks[bank].slots - idle_memory_->slots(bank);
        report.slots -= claimed;
        report.slot_bytes -= claimed * layout_.banks[bank].slot_bytes;
    }
    return report;
}

Report describe(const Index& index, const Layout& layout, const Settings& settings, const Cache& cache,
                const Stats& stats) {
    Report report;
    report.engine = cache.supply().engine();
    report.policy = settings.policy.name;
    report.slots = layout.slots();
    report.slot_bytes = layout.bytes();
    report.lent_bytes = stats.lent_bytes;
    const Cache::Holdings holdings = cache.holdings();
    report.ram_slots = holdings.places;
    report.held_experts = holdings.experts;
    report.ram_resident = stats.ram_resident;
    report.direct_io = index.direct();
    report.experts_per_layer = index.experts;
    for (const Layer& layer : index.layers) report.blocks.push_back(layer.block);
    report.resident.assign(stats.resident.begin(), stats.resident.end());
    report.counters = stats.figures();
    return report;
}

}  // namespace moe
