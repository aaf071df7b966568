#include "bind/ggml/pass/paused_graph.h"

#include <algorithm>
#include <utility>

#include "engine/base/error.h"

namespace moe {
namespace {

using Tensors = std::vector<ggml_tensor*>;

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

// A back end leaves out the nodes that lack the flag.
ggml_status run_range(ggml_backend_sched_t scheduler, const ggml_tensor* from, const ggml_tensor* to, Tensors but,
                      std::function<ggml_status()>& compute) {
    const auto is_left_out = [](const ggml_tensor* node) { return !(node->flags & GGML_TENSOR_FLAG_COMPUTE); };
    but.erase(std::remove_if(but.begin(), but.end(), is_left_out), but.end());
    const auto toggle = [](const Tensors* nodes) {
        for (ggml_tensor* node : *nodes) node->flags ^= GGML_TENSOR_FLAG_COMPUTE;
    };
    toggle(&but);
    const std::unique_ptr<const Tensors, decltype(toggle)> left_out(&but, toggle);
    const auto call = [](void* function) { return (*static_cast<std::function<ggml_status()>*>(function))(); };
    return ggml_backend_sched_with_range(scheduler, from, to, call, &compute);
}

uint8_t* base_of(const ggml_tensor* tensor) {
    return static_cast<uint8_t*>(ggml_backend_buffer_get_base(tensor->buffer));
}

}  // namespace

bool PausedGraph::allocated(bool copy, const Outline::Appended& appended) {
    const bool in_place = keep_addresses();
    snapshot_.reset();
    if (copy) snapshot_.reset(ggml_backend_sched_snapshot(scheduler_), ggml_sched_snapshot_free);
    const auto in_scheduler = bring_back();
    outline_ = Outline(scheduler_, appended);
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

std::shared_ptr<void> PausedGraph::bring_back() {
    if (!snapshot_) return nullptr;
    ggml_backend_sched_swap(scheduler_, snapshot_.get());
    return {scheduler_, [snapshot = snapshot_](ggml_backend_sched_t s) { ggml_backend_sched_swap(s, snapshot.get()); }};
}

// The scheduler makes the copies that come within the range.
void PausedGraph::restore_inputs(const Outline::Cut& from, const Outline::Cut& to) {
    for (size_t i = 0; i < outline_.inputs().size(); ++i) {
        const Outline::Input& input = outline_.inputs()[i];
        if (!from.node) {  // it has just been set
            if (!snapshot_ || !has_inputs_ || !inputs_[i].is_banded() || input.size() != 2 || !input[1].opens) continue;
            if (input[1].made >= to.place) continue;  // other micro-batches run before its back end does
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

void PausedGraph::move(const Tensors& live, const Shelf& shelf, bool back) {
    const auto stays_here = [&](const ggml_tensor* tensor) { return !shelf.takes || !shelf.takes(tensor); };
    live_bytes_ = bytes_of(live);
    if (bytes_of(live, stays_here) > room_) kept_ = keep_->take(room_ = outline_.live_bytes(stays_here));
    for (size_t i = 0, here = 0, there = 0; i < live.size(); ++i) {
        size_t& end = stays_here(live[i]) ? here : there;
        const size_t at = std::exchange(end, end + ggml_nbytes(live[i]));
        if (!stays_here(live[i]))
            shelf.move(live[i], i, at, back);
        else
            back ? keep_->set(live[i], kept_ + at) : keep_->get(live[i], kept_ + at);
    }
}

void PausedGraph::fetch_route(const Outline::Cut& cut, const Tensors& live) {
    const ggml_tensor* const ids = outline_.ids_at(cut);
    if (!(has_route_ = std::count(live.begin(), live.end(), root_of(ids)) && !ggml_is_empty(ids))) return;
    const size_t bytes = ggml_nelements(ids) * sizeof(int32_t);
    if (bytes > route_room_) route_ = keep_->take(route_room_ = bytes);
    keep_->get_rows(ids, route_);
}

// Before what is live comes back, which may lie where their inputs do.
ggml_status PausedGraph::run_hoisted(const Outline::Cut& cut, std::function<ggml_status()>& compute) {
    if (cut.hoisted.empty()) return GGML_STATUS_SUCCESS;
    restore_inputs({cut.hoisted[0], cut.hoisted_from}, cut);
    ggml_backend_sched_synchronize(scheduler_);
    const ggml_status status = run_range(scheduler_, cut.hoisted[0], cut.node, cut.overtaken, compute);
    ggml_backend_sched_synchronize(scheduler_);
    return status;
}

ggml_status PausedGraph::run(const Outline::Cut& from, const Outline::Cut& to, std::function<ggml_status()> compute,
                             const Shelf& shelf, bool wants_route) {
    const Tensors before = outline_.live_at(from), after = outline_.live_at(to);
    if (bytes_of(before) != live_bytes_ || (has_inputs_ && inputs_.size() != outline_.inputs().size()))
        throw Error("a micro-batch's graph changed: set ONEBIT_MOE_ONE_PASS=0");
    ggml_backend_sched_synchronize(scheduler_);  // the last graph's outputs may still be on their way out
    if (shelf.fetch) shelf.fetch();
    if (const ggml_status status = run_hoisted(from, compute); status != GGML_STATUS_SUCCESS) return status;
    restore_inputs(from, to);
    move(before, shelf, true);
    ggml_backend_sched_synchronize(scheduler_);
    const ggml_status status = run_range(scheduler_, from.node, to.node, to.hoisted, compute);
    if (shelf.takes) ggml_backend_sched_synchronize(scheduler_);  // not every back end orders its copies within a GPU
    move(after, shelf, false);
    has_route_ = false;
    if (wants_route && to.is_routed) fetch_route(to, after);
    ggml_backend_sched_synchronize(scheduler_);
    if (shelf.put_away) shelf.put_away();
    return status;
}

}  // namespace moe
