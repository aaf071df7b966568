// A worker's end of the connection.
#pragma once

namespace moe::rpc {

static std::string refusal;

static void require(bool sound, const char* otherwise) {
    if (!sound) throw std::runtime_error(otherwise);
}

static bool admit(ggml_cgraph* graph, bool fresh) try {
    if (!handler) return true;
    for (int i = 0; i < graph->n_nodes; ++i)
        require(graph->nodes[i] && !is_custom(graph->nodes[i]), "a graph has a node that cannot run here");
    handler->admit(graph, fresh);
    return true;
} catch (const std::exception& error) {
    refusal = error.what();
    return false;
}

Session::Session(rpc_server& server, socket_ptr socket) : server_(server), socket_(std::move(socket)) {
    if (!handler) {
        watch_link(socket_->descriptor(), 0);
        return;
    }
    wait_for_bytes(socket_->descriptor(), 0);
    handler->connected(socket_->descriptor(), server.backends[0]);
    beats_ = std::thread([this] { beat(); });
}

Session::~Session() {
    if (!handler) return;
    shutdown(socket_->descriptor(), SHUT_RDWR);
    ended_.set_value();
    beats_.join();
    server_.sync_all_backends();
    handler->disconnected(std::exchange(refusal, ""));
}

// A tunnel hides a cut link from the kernel, and so does a frozen process.
void Session::beat() {
    for (const auto ended = ended_.get_future();
         ended.wait_for(std::chrono::seconds(1)) != std::future_status::ready;) {
        const std::lock_guard lock(sending);
        if (busy_) socket_->send_data(&kBeat, sizeof kBeat);
    }
}

bool Session::next(uint8_t& command) try {
    for (std::vector<uint8_t> input;;) {
        busy_ = false;
        if (!socket_->recv_data(&command, 1)) return false;
        if (!handler) return true;
        busy_ = handler->knows_client();
        const bool is_question = command == RPC_CMD_DEVICE_COUNT || command == RPC_CMD_GET_ALIGNMENT ||
                                 command == RPC_CMD_GET_MAX_SIZE || command == RPC_CMD_GET_DEVICE_MEMORY ||
                                 command == RPC_CMD_GET_ALLOC_SIZE;
        require(is_question || command == kMessage || handler->knows_client(),
                "it has not shown that it runs this model with this pymoe");
        require(command != RPC_CMD_COMM_INIT, "--split-mode tensor is not served");
        if (command == RPC_CMD_FREE_BUFFER || command == kForgetGraphs) {
            server_.sync_all_backends();
            server_.stored_graphs[0].clear();
        }
        if (command != kMessage && command != kSetRuns && command != kForgetGraphs) return true;
        if (!recv_msg(socket_, input)) return false;
        if (command == kMessage) take_message(input);
        if (command == kSetRuns) take_runs(input);
    }
} catch (const std::exception& error) {
    refusal = error.what();
    return false;
}

ggml_tensor* Session::find_tensor(const rpc_tensor& described) {
    ggml_reset(scratch_.get());
    ggml_tensor* tensor = server_.deserialize_tensor(scratch_.get(), &described);
    require(tensor && tensor->buffer, "a message names a tensor outside its buffers");
    server_.sync_all_backends();
    return tensor;
}

void Session::take_message(const std::vector<uint8_t>& input) {
    require(input.size() >= sizeof(MessageHead) && input.size() <= kLongestText, "a message has an impossible size");
    const auto& head = *reinterpret_cast<const MessageHead*>(input.data());
    uint64_t buffer_bytes = 0;
    for (ggml_backend_buffer_t buffer : server_.buffers) buffer_bytes += ggml_backend_buffer_get_size(buffer);
    const std::string reply =
        handler->receive({reinterpret_cast<const char*>(&head + 1), input.size() - sizeof head},
                         head.tensor.id ? find_tensor(head.tensor) : nullptr, buffer_bytes, head.wants_reply);
    if (head.wants_reply) send_msg(socket_, reply.data(), reply.size());
}

void Session::take_runs(const std::vector<uint8_t>& input) {
    require(input.size() >= sizeof(SetHead) && (input.size() - sizeof(SetHead)) % sizeof(Run) == 0,
            "a message has an impossible size");
    const auto& head = *reinterpret_cast<const SetHead*>(input.data());
    ggml_tensor* tensor = find_tensor(head.tensor);
    uint64_t offset = head.offset;
    std::vector<uint64_t> words;
    const auto flush = [&] {
        const size_t bytes = words.size() * sizeof(uint64_t), room = ggml_nbytes(tensor);
        require(offset <= room && bytes <= room - offset, "a message runs past its tensor");
        ggml_backend_tensor_set(tensor, words.data(), std::exchange(offset, offset + bytes), bytes);
        words.clear();
    };
    constexpr size_t kMostWords = 1 << 19;
    const auto* const end = reinterpret_cast<const Run*>(input.data() + input.size());
    for (const auto* run = reinterpret_cast<const Run*>(&head + 1); run != end; ++run) {
        for (size_t left = run->count, now; left > 0; left -= now) {
            words.insert(words.end(), now = std::min(left, kMostWords - words.size()), uint64_t(run->word));
            if (words.size() == kMostWords) flush();
        }
    }
    flush();
}

}  // namespace moe::rpc
