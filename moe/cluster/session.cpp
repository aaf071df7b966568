#include "cluster/session.h"

#include <set>
#include <utility>

#include "engine/io/reader.h"

namespace moe {
namespace {

constexpr uint64_t kLoadPiece = 32 * MiB;
constexpr uint64_t kKeptOverhead = 128, kKeptSlack = 16 * MiB, kMostKeptBytes = uint64_t(1) << 44;
constexpr int kMostTokens = 1 << 24;

template <class Number>
Number number(const Json& value, Number least, Number most, const char* what) {
    if (!value.is_number_integer() || value < least || value > most)
        throw Error(format("a message names an unknown %s", what));
    return value;
}

}  // namespace

Session::~Session() {
    device_.finish();
    if (in_batch_) experts_.end_batch();
}

Json Session::receive(const Json& message, DeviceTensor* tensor) {
    const std::string action = message.at("do");
    if (action == "open") return open(message);
    require(opened_, "it has not been shown the model");
    if (action == "report") return status(true);
    if (action == "end") {
        end();
        return status(message.at("report"));
    }
    if (action == "start") {
        if (!streamer_) start(number<int64_t>(message.at("kept_bytes"), 0, kMostKeptBytes, "size"));
        return streamer().live_shape();
    }
    if (action == "load" && tensor) return {{"loaded", load(*tensor)}};

    const auto place = [&] { return number<int64_t>(message.at("place"), 0, INT64_MAX, "place"); };
    if (action == "assign") {
        assign(message);
    } else if (action == "router") {
        describe(message);
    } else if (action == "begin") {
        begin(message);
    } else if (action == "keep" && tensor) {
        keep(place(), *tensor);
    } else if (action == "restore" && tensor) {
        restore(place(), *tensor);
    } else {
        throw Error("a message asks for something unknown");
    }
    return Json::object();
}

Json Session::open(const Json& message) {
    if (message.at("version") != setup_.version)
        throw Error("it runs pymoe " + setup_.version + ", another version than the server's");
    require_same_model(setup_.environment, setup_.model, message.at("tensors"),
                       [this](int type) { return experts_.type_name(type); });

    std::set<int> whole, partial;
    for (const Json& entry : message.at("tensors")) {
        const std::string name = entry.at(0);
        if (const auto block = expert_block(name)) (setup_.model.tensors.count(name) ? whole : partial).insert(*block);
    }
    std::vector<int> blocks;
    std::set_difference(whole.begin(), whole.end(), partial.begin(), partial.end(), std::back_inserter(blocks));
    double expert_bytes = 0;
    for (const auto& [name, tensor] : setup_.model.tensors) {
        const auto block = expert_block(name);
        if (block && std::count(blocks.begin(), blocks.end(), *block))
            expert_bytes += double(tensor.bytes) / tensor.shape[2] / blocks.size();
    }
    Offer offer = experts_.offer(expert_bytes, device_.buffer_bytes());
    offer.blocks = std::move(blocks);
    opened_ = true;
    return offer;
}

void Session::assign(const Json& message) {
    require(!index_, "it already has its layers");
    std::vector<TensorEntry> entries;
    std::set<std::string> seen;
    for (const std::string& name : message.at("tensors").get<std::vector<std::string>>()) {
        require(expert_block(name) && setup_.model.tensors.count(name) && seen.insert(name).second,
                "a message names an unknown layer");
        entries.push_back(setup_.model.tensors.at(name));
    }
    index_.emplace(setup_.model.shards, entries,
                   number(message.at("top_k"), 1, kMaxExpertsPerLayer, "number of experts"));
    index_->partial = true;
    by_handle_ = std::move(entries);
}

bool Session::load(DeviceTensor& tensor) {
    const auto found = setup_.model.tensors.find(tensor.name());
    if (found == setup_.model.tensors.end()) return false;
    const TensorEntry& entry = found->second;
    require(entry.type == tensor.type() && entry.bytes == tensor.bytes(), "a weight has another size than its own");
    const SharedFile& shard = setup_.model.shards[entry.shard];
    for (uint64_t at = 0; at < entry.bytes; at += kLoadPiece) {
        const std::string piece =
            read_bytes(setup_.environment, shard, entry.offset + at, std::min(kLoadPiece, entry.bytes - at),
                       [&](uint64_t) { return setup_.gone(); });
        tensor.write(at, piece);
    }
    return true;
}

void Session::describe(const Json& message) {
    const int block = number(message.at("block"), 0, kMaxBlocks, "layer");
    const int layer = index_ ? index_->layer_of_block(block) : -1;
    require(layer >= 0, "a message names an unknown layer");
    const RouterNames names = message.at("names");
    const int experts = index_->layers[layer].experts;
    const auto router = setup_.model.tensors.find(names.weights);
    const bool has_router = router != setup_.model.tensors.end();
    if (!has_router && !names.weights.empty()) return;  // in a shard that it lacks
    require((!has_router || router->second.shape[1] == experts) && names.groups >= 0 && names.groups_used >= 0 &&
                (names.groups <= 1 || (experts % names.groups == 0 && names.groups_used <= names.groups)),
            "a message names an unknown router");
    if (routers_.emplace(layer, names).second && streamer_) experts_.describe_router(layer, names);
}

void Session::start(uint64_t kept_bytes) {
    require(index_.has_value(), "it has no layers yet");
    streamer_ = &experts_.start(*index_, by_handle_, device_.buffer_bytes(), kept_bytes);
    most_kept_bytes_ = kept_bytes;
    for (const auto& [layer, names] : routers_) experts_.describe_router(layer, names);
    streamer_->ready();
}

Streamer& Session::streamer() {
    require(streamer_, "it has not been started");
    return *streamer_;
}

void Session::begin(const Json& message) {
    const Shape shape = streamer().live_shape();
    require(!in_batch_, "a batch has not ended");
    Streamer::Batch batch;
    batch.tokens = number(message.at("tokens"), 1, kMostTokens, "number of tokens");
    token_ids_ = message.value("ids", std::vector<int32_t>());
    batch.token_ids = int(token_ids_.size()) == batch.tokens ? token_ids_.data() : nullptr;
    batch.decode = message.at("decode");
    batch.dry = message.at("dry");
    batch.guest = message.value("guest", false);
    batch.cancelled = [this](uint64_t) { return setup_.gone(); };
    if (message.contains("stage")) {
        const Json& given = message["stage"];
        const auto layer = [&](int i, int least) { return number(given.at(i), least, shape.layers(), "layer"); };
        const auto tokens = [&](int i) { return number(given.at(i), 0, kMostTokens, "number of tokens"); };
        const Stage stage{layer(0, 0), layer(1, layer(0, 0)), 0, layer(2, 0)};
        batch.stage = Streamer::Staging{reach_ahead(shape, stage), tokens(3), tokens(4), tokens(5)};
    }
    if (batch.stage ? batch.stage->opens : !batch.guest) kept_.clear(), kept_bytes_ = 0;
    experts_.begin_batch(std::move(batch));
    in_batch_ = true;
}

void Session::end() {
    require(std::exchange(in_batch_, false), "no batch has begun");
    device_.finish();
    if (const std::string error = experts_.end_batch(); !error.empty()) throw Error(error);
}

// What the server said at the start is an estimate, which one pass may overrun a little.
void Session::keep(uint64_t place, const DeviceTensor& tensor) {
    require(in_batch_ && !kept_.count(place), "a message keeps a tensor out of turn");
    require((kept_bytes_ + tensor.bytes() + kKeptOverhead) / 2 <= most_kept_bytes_ + kKeptSlack,
            "it is asked to keep more than was agreed");
    kept_bytes_ += (kept_[place] = tensor.read()).size() + kKeptOverhead;
}

void Session::restore(uint64_t place, DeviceTensor& tensor) {
    const auto kept = kept_.extract(place);
    require(kept && kept.mapped().size() == tensor.bytes(), "a message names a tensor that it has not kept");
    kept_bytes_ -= tensor.bytes() + kKeptOverhead;
    tensor.write(0, kept.mapped());
}

Json Session::status(bool with_report) {
    Json reply = {{"capacity", streamer().live_shape().capacity}};
    if (with_report) reply["report"] = pack(experts_.report());
    return reply;
}

}  // namespace moe
