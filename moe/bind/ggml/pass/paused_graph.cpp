#include "bind/ggml/pass/paused_graph.h"

#include <algorithm>
#include <utility>

#include "engine/base/error.h"

namespace moe {
namespace {

using Tensors = std::vector<ggml_tensor*>;

constexpr size_t kOnTheShelf = SIZE_MAX;

uint64_t bytes_of(const Tensors& tensors, const PausedGraph::Shelf& shelf = {}) {
    uint64_t bytes = 0;
    for (const ggml_tensor* tensor : tensors) bytes += shelf.takes && shelf.takes(tensor) ? 0 : ggml_nbytes(tensor);
    return bytes;
}

// Each once.
Tensors transients_of(ggml_backend_sched_t scheduler) {
    const Tensors nodes = nodes_of(scheduler);
    Tensors all;
    std::unordered_set<const ggml_tensor*> seen(2 * nodes.size());
    const auto add = [&](ggml_tensor* tensor) {
        if (tensor && is_transient(tensor) && seen.insert(tensor).second) all.push_back(tensor);
    };
    for (ggml_tensor* node : nodes) {
        add(node);
        std::for_each(node->src, node->src + GGML_MAX_SRC, add);
    }
    return all;
}

uint8_t* base_of(const ggml_tensor* tensor) {
    return static_cast<uint8_t*>(ggml_backend_buffer_get_base(tensor->buffer));
}

}  // namespace

bool PausedGraph::allocated(bool copy) {
    const bool in_place = keep_addresses();
    snapshot_.reset();
    if (copy) snapshot_.reset(ggml_backend_sched_snapshot(scheduler_), ggml_sched_snapshot_free);
    const auto in_scheduler = bring_back();
    outline_ = Outline(scheduler_);
    return in_place;
}

bool PausedGraph::keep_addresses() {
    const Tensors tensors = transients_of(scheduler_);
    buffers_.clear();
    for (const ggml_tensor* t : tensors)
        buffers_.insert(
            {t->buffer, ggml_backend_buffer_get_type(t->buffer), base_of(t), ggml_backend_buffer_get_size(t->buffer)});
    if (addresses_.empty()) {
        for (const ggml_tensor* t : tensors)
            addresses_.push_back({t->buffer, size_t(static_cast<uint8_t*>(t->data) - base_of(t))});
        return true;
    }
    // Buffers that were replaced by larger ones will do, but not ones that were divided differently.
    std::map<const void*, const void*> now, before;
    bool fits = tensors.size() == addresses_.size();
    for (size_t i = 0; fits && i < tensors.size(); ++i) {
        ggml_backend_buffer_t buffer = tensors[i]->buffer;
        fits = now.try_emplace(addresses_[i].buffer, buffer).first->second == buffer &&
               before.try_emplace(buffer, addresses_[i].buffer).first->second == addresses_[i].buffer &&
               addresses_[i].offset + ggml_nbytes(tensors[i]) <= ggml_backend_buffer_get_size(buffer);
    }
    for (size_t i = 0; fits && i < tensors.size(); ++i) tensors[i]->data = base_of(tensors[i]) + addresses_[i].offset;
    return fits;
}

bool PausedGraph::keep_inputs(uint64_t& room) {
    if (has_inputs_ || !snapshot_) return true;
    std::vector<KeptInput> inputs;
    uint64_t bytes = 0;
    for (const Outline::Input& input : outline_.inputs()) {
        const ggml_tensor* tensor = input[0].tensor;
        if (!ggml_backend_buffer_is_host(tensor->buffer) || !ggml_is_contiguous(tensor)) return false;
        if ((bytes += inputs.emplace_back(tensor).bytes()) > room) return false;
    }
    room -= bytes;
    for (size_t i = 0; i < inputs.size(); ++i) inputs[i].save(outline_.inputs()[i][0].tensor, *keep_);
    inputs_ = std::move(inputs);
    return has_inputs_ = true;
}

bool PausedGraph::is_kept(const Buffers& buffers) const {
    return snapshot_ && has_inputs_ && std::includes(buffers.begin(), buffers.end(), buffers_.begin(), buffers_.end());
}

uint64_t PausedGraph::live_bytes(const Shelf& shelf) const {
    uint64_t most = 0;
    for (const auto& [block, cut] : outline_.cuts()) most = std::max(most, bytes_of(outline_.live_at(cut), shelf));
    return most;
}

std::shared_ptr<void> PausedGraph::bring_back() {
    if (!snapshot_) return nullptr;
    ggml_backend_sched_swap(scheduler_, snapshot_.get());
    return {scheduler_, [snapshot = snapshot_](ggml_backend_sched_t s) { ggml_backend_sched_swap(s, snapshot.get()); }};
}

// The scheduler makes the copies that come within the range.
void PausedGraph::restore_inputs(Outline::Cut from, Outline::Cut to) {
    for (size_t i = 0; i < outline_.inputs().size(); ++i) {
        const Outline::Input& input = outline_.inputs()[i];
        if (!from.node) {  // it has just been set
            if (!snapshot_ || !has_inputs_ || !inputs_[i].is_banded() || input.size() != 2 || !input[1].opens) continue;
            ggml_backend_sched_skip_copies(scheduler_, input[0].tensor);
            inputs_[i].restore(input[1].tensor, *keep_);
            continue;
        }
        for (const Outline::Holder& holder : input) {
            if (holder.made >= from.place || !holder.is_used(from.place, to.place)) continue;
            has_inputs_ ? inputs_[i].restore(holder.tensor, *keep_)
                        : ggml_backend_tensor_copy(input[0].tensor, holder.tensor);
        }
    }
}

void PausedGraph::move(Outline::Cut cut, const Shelf& shelf, bool back) {
    const Tensors live = outline_.live_at(cut);
    live_bytes_ = bytes_of(live);
    if (bytes_of(live, shelf) > room_) kept_ = keep_->take(room_ = live_bytes(shelf));
    kept_at_.assign(live.size(), kOnTheShelf);
    for (size_t i = 0, at = 0; i < live.size(); ++i) {
        if (shelf.takes && shelf.takes(live[i])) {
            shelf.move(live[i], i, back);
            continue;
        }
        kept_at_[i] = std::exchange(at, at + ggml_nbytes(live[i]));
        back ? keep_->set(live[i], kept_ + kept_at_[i]) : keep_->get(live[i], kept_ + kept_at_[i]);
    }
}

ggml_status PausedGraph::run(Outline::Cut from, Outline::Cut to, std::function<ggml_status()> compute,
                             const Shelf& shelf) {
    if (bytes_of(outline_.live_at(from)) != live_bytes_ || (has_inputs_ && inputs_.size() != outline_.inputs().size()))
        throw Error("a micro-batch's graph changed: set ONEBIT_MOE_ONE_PASS=0");
    ggml_backend_sched_synchronize(scheduler_);  // the last graph's outputs may still be on their way out
    restore_inputs(from, to);
    move(from, shelf, true);
    ggml_backend_sched_synchronize(scheduler_);
    const auto call = [](void* function) { return (*static_cast<std::function<ggml_status()>*>(function))(); };
    const ggml_status status = ggml_backend_sched_with_range(scheduler_, from.node, to.node, call, &compute);
    move(to, shelf, false);
    ggml_backend_sched_synchronize(scheduler_);
    return status;
}

const uint8_t* PausedGraph::kept(Outline::Cut cut, const ggml_tensor* tensor) const {
    const Tensors live = outline_.live_at(cut);
    const size_t i = std::find(live.begin(), live.end(), root_of(tensor)) - live.begin();
    return i == live.size() || kept_at_[i] == kOnTheShelf ? nullptr : kept_ + kept_at_[i] + tensor->view_offs;
}

}  // namespace moe
