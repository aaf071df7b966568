#include "bind/ggml/pass/outline.h"

#include <algorithm>
#include <climits>
#include <unordered_map>
#include <utility>

#include "engine/io/index.h"
#include "ggml-impl.h"
#include "include/graph_range.h"

namespace moe {
namespace {

// A graph that is only reserved has no buffers.
bool is_graphs(const ggml_tensor* root) {
    return !root->buffer || is_transient(root);
}

// The scheduler names a weight's copy on another backend BACKEND#NAME#N.
std::optional<int> block_of(const ggml_tensor* node) {
    if (node->op != GGML_OP_MUL_MAT_ID) return {};
    const auto fields = split(node->src[0]->name, '#');
    return expert_block(std::string(fields[fields.size() > 1]));
}

std::vector<ggml_sched_copy> copies_of(ggml_backend_sched_t scheduler) {
    using Copies = std::vector<ggml_sched_copy>;
    Copies copies;
    const auto add = [](ggml_sched_copy copy, void* list) { static_cast<Copies*>(list)->push_back(copy); };
    ggml_backend_sched_each_copy(scheduler, add, &copies);
    return copies;
}

// By root, in the order of their first use.
struct Survey {
    explicit Survey(const std::vector<ggml_tensor*>& nodes) {
        numbers.reserve(2 * nodes.size());
        for (int place = 0; place < int(nodes.size()); ++place) {
            ggml_tensor* const node = nodes[place];
            const bool computes = !ggml_op_is_empty(node->op);
            // A view that the scheduler has added stands for a copy to another backend.
            const bool reads = computes || (node->op == GGML_OP_NONE && node->src[0]);
            if (Root* own = note(node, place, reads); own && own->made < 0 && (computes || !node->view_src))
                own->made = place;
            // With a pipeline, every copy is flagged as both.
            if ((node->flags & GGML_TENSOR_FLAG_OUTPUT) && !(node->flags & GGML_TENSOR_FLAG_INPUT))
                outputs.insert(root_of(node));
            for (ggml_tensor* source : node->src) note(source, place, reads);
        }
    }

    struct Root {
        ggml_tensor* tensor;
        int made = -1;  // or first written
        int first = 0, last = 0;
        std::vector<int> places = {};  // of an input or a copy
    };

    Root* note(ggml_tensor* tensor, int place, bool reads) {
        ggml_tensor* const root = tensor && tensor->view_src ? tensor->view_src : tensor;
        if (!root || !(reads || is_graphs(root))) return nullptr;
        const auto [number, is_new] = numbers.try_emplace(root, roots.size());
        Root& found = is_new ? roots.emplace_back(Root{root, -1, place}) : roots[number->second];
        found.last = place;
        if (root->op == GGML_OP_NONE && is_graphs(root)) found.places.push_back(place);
        return &found;
    }

    std::vector<Root> roots;
    std::unordered_map<const ggml_tensor*, size_t> numbers;
    std::unordered_set<const ggml_tensor*> outputs;
};

// So it cannot be the later part of a fusion.
bool starts_afresh(const ggml_tensor* node) {
    return !any_source(node, [](const ggml_tensor* source) { return root_of(source)->op != GGML_OP_NONE; });
}

using States = std::vector<const Survey::Root*>;

// Just after the block before has stored its state, which it began to use before its last matmul.
Outline::Cut cut_among_updates(ggml_backend_sched_t scheduler, const std::vector<ggml_tensor*>& nodes,
                               const States& states, int last_matmul, int next_matmul) {
    int stored = -1;
    for (const Survey::Root* state : states)
        stored = state->first <= last_matmul ? std::max(stored, state->last) : stored;
    if (stored <= last_matmul || stored >= next_matmul || nodes[stored]->op != GGML_OP_CPY) return {};
    int place = stored + 1;
    while (ggml_op_is_empty(nodes[place]->op)) ++place;
    std::unordered_set<const ggml_tensor*> early;
    for (const Survey::Root* state : states) {
        if (state->first < place && state->last >= place) early.insert(state->tensor);
    }
    Outline::Cut cut{nodes[place], ggml_backend_sched_place(scheduler, nodes[place])};
    for (int i = last_matmul + 1; i < place; ++i) {
        if (ggml_op_is_empty(nodes[i]->op)) continue;
        const auto is_early = [&](const ggml_tensor* source) { return early.count(root_of(source)); };
        const auto is_late = [&](const ggml_tensor* s) { return !is_early(s) && root_of(s)->op != GGML_OP_NONE; };
        if (!any_source(nodes[i], is_early)) {
            if (!cut.hoisted.empty()) cut.overtaken.push_back(nodes[i]);
            continue;
        }
        if (any_source(nodes[i], is_late)) return {};
        if (cut.hoisted.empty()) cut.hoisted_from = i;
        cut.hoisted.push_back(nodes[i]);
        early.insert(root_of(nodes[i]));
    }
    return cut;
}

std::map<int, Outline::Cut> find_cuts(ggml_backend_sched_t scheduler, const std::vector<ggml_tensor*>& nodes,
                                      const Survey& survey, const Outline::Appended& appended) {
    States states;
    std::vector<uint8_t> spanned(nodes.size());
    for (const Survey::Root& root : survey.roots) {
        if (is_graphs(root.tensor) || root.made < 0 || appended.count(root.tensor)) continue;
        states.push_back(&root);
        std::fill(spanned.begin() + root.first + 1, spanned.begin() + root.last + 1, true);
    }
    std::map<int, Outline::Cut> cuts;
    for (int i = 0, last_matmul = -1; i < int(nodes.size()); ++i) {
        const auto block = block_of(nodes[i]);
        if (!block) continue;
        const int after = std::exchange(last_matmul, i);
        if (!cuts.empty() && *block <= cuts.rbegin()->first) continue;
        int before = i;
        while (spanned[before]) --before;
        Outline::Cut& cut = cuts[*block];
        if (before == i || (before > after && starts_afresh(nodes[before])))
            cut = {nodes[before], ggml_backend_sched_place(scheduler, nodes[before]), before == i};
        else if (!(cut = cut_among_updates(scheduler, nodes, states, after, i)).node)
            cut.place = ggml_backend_sched_place(scheduler, nodes[i]);
    }
    return cuts;
}

}  // namespace

bool is_transient(const ggml_tensor* tensor) {
    return tensor->buffer && ggml_backend_buffer_get_usage(tensor->buffer) == GGML_BACKEND_BUFFER_USAGE_COMPUTE;
}

uint64_t bytes_of(const std::vector<ggml_tensor*>& tensors, const std::function<bool(const ggml_tensor*)>& counts) {
    uint64_t bytes = 0;
    for (const ggml_tensor* tensor : tensors) bytes += !counts || counts(tensor) ? ggml_nbytes(tensor) : 0;
    return bytes;
}

std::vector<ggml_tensor*> nodes_of(ggml_backend_sched_t scheduler) {
    ggml_cgraph* order = ggml_backend_sched_order(scheduler);
    return {ggml_graph_nodes(order), ggml_graph_nodes(order) + ggml_graph_n_nodes(order)};
}

std::unordered_set<const ggml_tensor*> written_between(ggml_backend_sched_t scheduler, const ggml_tensor* from,
                                                       const ggml_tensor* to) {
    const std::vector<ggml_tensor*> nodes = nodes_of(scheduler);
    std::unordered_set<const ggml_tensor*> written;
    for (auto node = from ? std::find(nodes.begin(), nodes.end(), from) : nodes.begin();
         node != nodes.end() && *node != to; ++node) {
        if (!ggml_op_is_empty((*node)->op)) written.insert(root_of(*node));
    }
    return written;
}

bool Outline::Holder::is_used(int from, int to) const {
    const auto use = std::lower_bound(uses.begin(), uses.end(), from);
    return use != uses.end() && *use < to;
}

Outline::Outline(ggml_backend_sched_t scheduler, const Appended& appended) {
    const std::vector<ggml_tensor*> nodes = nodes_of(scheduler);
    const std::vector<ggml_sched_copy> copies = copies_of(scheduler);
    const Survey survey(nodes);
    places_ = int(nodes.size());
    cuts_ = find_cuts(scheduler, nodes, survey, appended);
    if (cuts_.empty()) return;

    std::unordered_set<const ggml_tensor*> input_copies;
    for (const Survey::Root& root : survey.roots) {
        if (!(root.tensor->flags & GGML_TENSOR_FLAG_INPUT) || root.made == root.first || !is_graphs(root.tensor))
            continue;
        Input input{{root.tensor, -1, false, root.places}};
        for (const ggml_sched_copy& each : copies) {
            if (each.source != root.tensor) continue;
            const Survey::Root& copy = survey.roots[survey.numbers.at(each.copy)];
            input.push_back({each.copy, copy.made, each.opens, copy.places});
            input_copies.insert(each.copy);
        }
        const auto outlasts = [&](const Holder& each) { return each.is_used(cuts_.begin()->second.place, INT_MAX); };
        if (std::any_of(input.begin(), input.end(), outlasts)) inputs_.push_back(std::move(input));
    }

    std::vector<int> places;
    for (const auto& [block, cut] : cuts_) {
        places.push_back(cut.place);
        for (const ggml_sched_copy& each : copies) {
            if (cut.is_routed && each.copy == cut.node->src[2] &&
                survey.roots[survey.numbers.at(each.copy)].made >= cut.place)
                copied_ids_[each.copy] = each.source;
        }
    }
    for (const Survey::Root& root : survey.roots) {
        const int last = survey.outputs.count(root.tensor) ? INT_MAX : root.last;
        const auto next_cut = std::upper_bound(places.begin(), places.end(), root.made);
        if (root.made >= 0 && next_cut != places.end() && *next_cut <= last && is_graphs(root.tensor) &&
            !input_copies.count(root.tensor))
            lives_.push_back({root.tensor, root.made, last});
    }
}

std::vector<ggml_tensor*> Outline::live_at(const Cut& cut) const {
    std::vector<ggml_tensor*> live;
    for (const Life& life : lives_) {
        const bool is_made = life.made < cut.place && !std::count(cut.hoisted.begin(), cut.hoisted.end(), life.tensor);
        if (cut.node && is_made && life.last >= cut.place) live.push_back(life.tensor);
    }
    return live;
}

uint64_t Outline::live_bytes(const std::function<bool(const ggml_tensor*)>& counts) const {
    uint64_t most = 0;
    for (const auto& [block, cut] : cuts_) most = std::max(most, bytes_of(live_at(cut), counts));
    return most;
}

const ggml_tensor* Outline::ids_at(const Cut& cut) const {
    const auto copied = copied_ids_.find(cut.node->src[2]);
    return copied == copied_ids_.end() ? cut.node->src[2] : copied->second;
}

}  // namespace moe
