#include "llama/workers/session.h"

#include <set>

#include "ggml/machines.h"
#include "llama/model_stream.h"
#include "os/memory.h"
#include "os/system.h"
#include "plan/plan.h"

namespace moe {
namespace {

constexpr uint64_t kLoadPiece = 32 * MiB;
constexpr uint64_t kProgramBytes = 192 * MiB, kDriverBytes = 256 * MiB;  // the first has the graphs that it keeps
constexpr int kMostTokens = 1 << 24;

void require(bool sound, const char* otherwise) {
    if (!sound) throw Error(otherwise);
}

int number(const Json& value, int least, int most, const char* what) {
    if (!value.is_number_integer() || value < least || value > most)
        throw Error(format("a message names an unknown %s", what));
    return value;
}

}  // namespace

WorkerSession::WorkerSession(const Setup& setup, ggml_backend_t backend, std::function<bool()> gone)
    : setup_(setup), backend_(backend), gone_(std::move(gone)) {}

WorkerSession::~WorkerSession() {
    if (in_batch_) weights_->end_batch();
    if (weights_) publish(weights_->report(), setup_.settings);
}

Json WorkerSession::receive(const Json& message, ggml_tensor* tensor, uint64_t buffer_bytes) {
    const std::string action = message.at("do");
    if (action == "open") return open(message, buffer_bytes);
    require(opened_, "it has not been shown the model");
    if (action == "report") return status(true);
    if (action == "end") {
        require(std::exchange(in_batch_, false), "no batch has begun");
        ggml_backend_synchronize(backend_);
        if (const std::string error = weights_->end_batch(); !error.empty()) throw Error(error);
        return status(message.at("report"));
    }
    if (action == "start") {
        if (!weights_) start(message.at("kept_bytes"), buffer_bytes);
        return streamer().live_shape();
    }
    if (action == "load" && tensor) return {{"loaded", load(*tensor)}};

    if (action == "assign") {
        assign(message);
    } else if (action == "router") {
        describe(message);
    } else if (action == "begin") {
        begin(message);
    } else if (action == "keep" && tensor) {
        keep(message.at("place"), *tensor);
    } else if (action == "restore" && tensor) {
        restore(message.at("place"), *tensor);
    } else {
        throw Error("a message asks for something unknown");
    }
    return Json::object();
}

Json WorkerSession::open(const Json& message, uint64_t buffer_bytes) {
    if (message.at("version") != protocol_version())
        throw Error(format("it runs pymoe %s, another version than the server's", protocol_version()));
    require_same_model(setup_.model, message.at("tensors"));
    opened_ = true;
    const bool on_cpu = is_cpu(setup_.device);
    if (buffer_bytes == 0)
        machine_ = describe_machine(on_cpu ? std::vector<ggml_backend_dev_t>() : std::vector{setup_.device});

    Offer offer;
    offer.device = ggml_backend_dev_description(setup_.device);
    offer.free_bytes = machine_.usable_bytes + (shares_host_memory(setup_.device) ? 0 : free_memory(setup_.device));
    offer.memory_rate = on_cpu ? machine_.memory_rate : machine_.gpus.at(0).memory_rate;
    offer.compute_rate = on_cpu ? setup_.threads * kThreadRate : machine_.gpus.at(0).compute_rate;
    std::set<int> whole, partial;
    for (const Json& entry : message.at("tensors")) {
        const std::string name = entry.at(0);
        if (const auto block = expert_block(name)) (setup_.model.tensors.count(name) ? whole : partial).insert(*block);
    }
    std::set_difference(whole.begin(), whole.end(), partial.begin(), partial.end(), std::back_inserter(offer.blocks));
    double expert_bytes = 0;
    for (const auto& [name, tensor] : setup_.model.tensors) {
        const auto block = expert_block(name);
        if (block && std::count(offer.blocks.begin(), offer.blocks.end(), *block))
            expert_bytes += double(tensor.bytes) / tensor.shape[2] / offer.blocks.size();
    }
    offer.capacity = capacity_of(setup_.device, 1, setup_.settings, expert_bytes);
    return offer;
}

void WorkerSession::assign(const Json& message) {
    require(!index_, "it already has its layers");
    std::vector<TensorEntry> entries;
    for (const std::string& name : message.at("tensors").get<std::vector<std::string>>()) {
        require(expert_block(name) && setup_.model.tensors.count(name), "a message names an unknown layer");
        entries.push_back(setup_.model.tensors.at(name));
    }
    index_.emplace(setup_.model.shards, entries,
                   number(message.at("top_k"), 1, kMaxExpertsPerLayer, "number of experts"));
    index_->partial = true;
    context_.reset(ggml_init({(entries.size() + 1) * ggml_tensor_overhead(), nullptr, true}));
    for (const TensorEntry& entry : entries) {
        ggml_tensor* tensor = ggml_new_tensor(context_.get(), ggml_type(entry.type), 3, entry.shape);
        by_handle_.push_back(ggml_set_name(tensor, entry.name.c_str()));
    }
}

bool WorkerSession::load(ggml_tensor& tensor) {
    const auto found = setup_.model.tensors.find(tensor.name);
    if (found == setup_.model.tensors.end()) return false;
    const TensorEntry& entry = found->second;
    require(entry.type == tensor.type && entry.bytes == ggml_nbytes(&tensor), "a weight has another size than its own");
    const SharedFile& shard = setup_.model.shards[entry.shard];
    for (uint64_t at = 0; at < entry.bytes; at += kLoadPiece) {
        const std::string piece = read_bytes(system_environment(), shard, entry.offset + at,
                                             std::min(kLoadPiece, entry.bytes - at), [&](uint64_t) { return gone_(); });
        ggml_backend_tensor_set(&tensor, piece.data(), at, piece.size());
    }
    return true;
}

void WorkerSession::describe(const Json& message) {
    const int block = number(message.at("block"), 0, kMaxBlocks, "layer");
    const int layer = index_ ? index_->layer_of_block(block) : -1;
    require(layer >= 0, "a message names an unknown layer");
    const RouterNames names = message.at("names");
    const int experts = index_->layers[layer].experts;
    const auto router = setup_.model.tensors.find(names.weights);
    if (router == setup_.model.tensors.end()) return;  // in a shard that it lacks
    require(router->second.shape[1] == experts && names.groups >= 0 && names.groups_used >= 0 &&
                (names.groups <= 1 || (experts % names.groups == 0 && names.groups_used <= names.groups)),
            "a message names an unknown router");
    if (routers_.emplace(layer, names).second && weights_) describe_router(*weights_, setup_.model, layer, names);
}

void WorkerSession::start(uint64_t other_bytes, uint64_t buffer_bytes) {
    require(index_.has_value(), "it has no layers yet");
    StreamedWeights::Options options;
    Settings& settings = options.settings = setup_.settings;
    settings.device = lower(ggml_backend_dev_name(setup_.device));
    options.choice.gpus = {setup_.device};
    options.shard_names = setup_.shard_names;
    options.log = setup_.log;
    const bool on_cpu = is_cpu(setup_.device);
    options.available_ram =
        minus(machine_.usable_bytes + machine_.reserve_bytes, shares_host_memory(setup_.device) ? buffer_bytes : 0);

    if (settings.slots->unit == Budget::Unit::Auto) {
        std::vector<ggml_backend_dev_t> devices;
        const Layout whole = lay_out(*index_, place_layers(*index_, options.choice, settings.device, devices),
                                     {Budget::Unit::Share, 1}, settings.per_layer);
        Footprint footprint;
        footprint.pools.resize(1 + !on_cpu);
        footprint.pools.back().dense = buffer_bytes;
        footprint.context = 1;
        footprint.program_bytes = other_bytes + kProgramBytes + (on_cpu ? 0 : kDriverBytes);
        for (const Layer& layer : index_->layers) {
            const uint64_t bytes = layer.experts * whole.bank(int(footprint.layers.size())).slot_bytes;
            footprint.layers.push_back({!on_cpu, !on_cpu, layer.experts, bytes});
        }
        Wishes wishes;
        wishes.most_tier_bytes = settings.ram_bytes.value_or(UINT64_MAX);
        const Plan plan = share_memory(machine_, wishes, {1, 1}, footprint, 1);
        require(plan.fit != Plan::Fit::No,
                "it has no memory left for experts: lower --ctx-size or --ubatch-size, or its --tensor-split");
        settings.slots = Budget{Budget::Unit::ByDevice};
        settings.ram_bytes = plan.tier_bytes;
        settings.reserve_bytes = machine_.reserve_bytes;
        options.pinnable = plan.pinnable_bytes;
        options.choice.shares[setup_.device] = plan.pools.back().share;
    }
    StreamedWeights::Placeholders placeholders;
    for (ggml_tensor* tensor : by_handle_) placeholders[tensor->name] = tensor;
    weights_ = std::make_unique<StreamedWeights>(system_environment(), *index_, placeholders, options);
    describe_tables(*weights_, setup_.model);
    for (const auto& [layer, names] : routers_) describe_router(*weights_, setup_.model, layer, names);
    streamer().ready();
}

Streamer& WorkerSession::streamer() {
    require(weights_ != nullptr, "it has not been started");
    return *weights_->streamer();
}

void WorkerSession::begin(const Json& message) {
    const Shape shape = streamer().live_shape();
    require(!in_batch_, "a batch has not ended");
    Streamer::Batch batch;
    batch.tokens = number(message.at("tokens"), 1, kMostTokens, "number of tokens");
    token_ids_ = message.value("ids", std::vector<int32_t>());
    batch.token_ids = int(token_ids_.size()) == batch.tokens ? token_ids_.data() : nullptr;
    batch.decode = message.at("decode");
    batch.dry = message.at("dry");
    batch.cancelled = [this](uint64_t) { return gone_(); };
    if (message.contains("stage")) {
        const Json& given = message["stage"];
        const auto layer = [&](int i, int least) { return number(given.at(i), least, shape.layers(), "layer"); };
        const auto tokens = [&](int i) { return number(given.at(i), 0, kMostTokens, "number of tokens"); };
        const Stage stage{layer(0, 0), layer(1, layer(0, 0)), 0, layer(2, 0)};
        batch.stage = Streamer::Staging{reach_ahead(shape, stage), tokens(3), tokens(4), tokens(5)};
    }
    if (!batch.stage || batch.stage->opens) kept_.clear();
    weights_->begin_batch(std::move(batch));
    in_batch_ = true;
}

void WorkerSession::keep(uint64_t place, const ggml_tensor& tensor) {
    std::string& bytes = kept_[place];
    bytes.resize(ggml_nbytes(&tensor));
    ggml_backend_tensor_get(&tensor, bytes.data(), 0, bytes.size());
}

void WorkerSession::restore(uint64_t place, ggml_tensor& tensor) {
    const auto kept = kept_.extract(place);
    require(kept && kept.mapped().size() == ggml_nbytes(&tensor), "a message names a tensor that it has not kept");
    ggml_backend_tensor_set(&tensor, kept.mapped().data(), 0, kept.mapped().size());
}

Json WorkerSession::status(bool with_report) {
    Json reply = {{"capacity", streamer().live_shape().capacity}};
    if (with_report) reply["report"] = pack(weights_->report());
    return reply;
}

// The weight that came with a matmul is only a handle, and gives way to this process's own placeholder.
void WorkerSession::admit(ggml_cgraph* graph, bool fresh) {
    constexpr const char* kUnknown = "a graph names an unknown stream";
    for (int i = 0; i < ggml_graph_n_nodes(graph); ++i) {
        ggml_tensor* node = ggml_graph_node(graph, i);
        require(!(node->flags & (GGML_TENSOR_FLAG_STREAMED | kRemoteFlag)), kUnknown);
        for (ggml_tensor*& source : node->src) {
            if (!source || !(source->flags & (GGML_TENSOR_FLAG_STREAMED | kRemoteFlag))) continue;
            require(node->op == GGML_OP_MUL_MAT_ID && &source == node->src && in_batch_, kUnknown);
            if (!fresh) continue;
            const uint32_t handle = source->op_params[GGML_EXPERT_STREAM_AT];
            require((source->flags & kRemoteFlag) && handle < by_handle_.size(), kUnknown);
            ggml_tensor* own = by_handle_[handle];
            require(own->type == source->type && ggml_are_same_shape(own, source), kUnknown);
            source = own;
        }
    }
}

}  // namespace moe
