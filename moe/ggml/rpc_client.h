// A server's end of the connection to a worker. Upstream would abort when it breaks.
#pragma once

#include <poll.h>

namespace moe::rpc {

constexpr size_t kMostGraphs = 64;  // that a worker keeps. Upstream's 1,024 could take gigabytes
constexpr size_t kFewestForRuns = 1 << 14;

static bool is_worker(const rpc_dispatcher& link) {
    return link.flags & kWorkerFlag;
}

// An attention mask is a few runs in each row, and is sent again for every stage. Empty for anything else.
static std::vector<uint8_t> as_runs(const rpc_dispatcher::rpc_msg& message) {
    const auto* head = static_cast<const uint8_t*>(message.input.get());
    const auto* bytes = message.payload ? static_cast<const uint8_t*>(message.payload) : head + sizeof(SetHead);
    const size_t size = message.input_size + message.payload_size - sizeof(SetHead);
    if (size < kFewestForRuns || size % sizeof(uint64_t)) return {};
    std::vector<uint8_t> encoded(head, head + sizeof(SetHead));
    for (size_t at = 0; at < size;) {
        if (encoded.size() > kFewestForRuns / 4 + at / 4) return {};
        Run run = {};
        memcpy(&run.word, bytes + at, sizeof run.word);
        for (; at < size && run.count < UINT32_MAX && !memcmp(bytes + at, &run.word, sizeof run.word); ++run.count)
            at += sizeof run.word;
        encoded.insert(encoded.end(), reinterpret_cast<uint8_t*>(&run), reinterpret_cast<uint8_t*>(&run + 1));
    }
    return encoded;
}

static bool converse(const socket_ptr& socket, const rpc_dispatcher::rpc_msg& message) {
    const std::vector<uint8_t> runs = message.cmd == RPC_CMD_SET_TENSOR ? as_runs(message) : std::vector<uint8_t>();
    if (!runs.empty()) return send_rpc_cmd(socket, kSetRuns, runs.data(), runs.size());
    if (!send_rpc_cmd_payload(socket, message.cmd, message.input.get(), message.input_size, message.payload,
                              message.payload_size))
        return false;
    if (!message.output) return true;
    uint64_t size = kBeat;
    while (size == kBeat) {
        if (!socket->recv_data(&size, sizeof size)) return false;
    }
    if (message.cmd != kMessage) return size == message.output_size && socket->recv_data(message.output, size);
    auto& reply = *static_cast<std::string*>(message.output);
    reply.resize(std::min(size, kLongestText));
    return size == reply.size() && socket->recv_data(reply.data(), size);
}

// Enough for ggml to go on until somebody asks whether the link is lost.
static void make_up_reply(const rpc_dispatcher::rpc_msg& message) {
    if (message.cmd == kMessage) return static_cast<std::string*>(message.output)->clear();
    memset(message.output, 0, message.output_size);
    const auto answer = [&](auto reply) { memcpy(message.output, &reply, sizeof reply); };
    constexpr uint64_t kAligned = 4096;
    if (message.cmd == RPC_CMD_BUFFER_GET_BASE || message.cmd == RPC_CMD_GET_ALIGNMENT) answer(kAligned);
    if (message.cmd == RPC_CMD_GET_MAX_SIZE) answer(UINT64_MAX);
    if (message.cmd == RPC_CMD_ALLOC_BUFFER) {
        const auto& request = *static_cast<const rpc_msg_alloc_buffer_req*>(message.input.get());
        answer(rpc_msg_alloc_buffer_rsp{kAligned, request.size});
    }
    if (message.cmd == RPC_CMD_GET_ALLOC_SIZE) {
        const rpc_tensor& described = static_cast<const rpc_msg_get_alloc_size_req*>(message.input.get())->tensor;
        ggml_tensor tensor = {};
        tensor.type = ggml_type(described.type);
        for (int i = 0; i < GGML_MAX_DIMS; ++i) tensor.ne[i] = described.ne[i], tensor.nb[i] = described.nb[i];
        answer(uint64_t(ggml_nbytes(&tensor)));
    }
}

static bool exchange(rpc_dispatcher& link, const void* queued) {
    if (!is_worker(link)) return false;
    const auto& message = *static_cast<const rpc_dispatcher::rpc_msg*>(queued);
    if (!link.lost && !converse(link.sock, message)) {
        link.lost = true;
        shutdown(link.sock->descriptor(), SHUT_RDWR);
    }
    if (link.lost && message.output) make_up_reply(message);
    if (message.cmd == RPC_CMD_FREE_BUFFER) {  // the worker forgets them too
        const std::lock_guard lock(link.graph_mutex);
        link.graph_uids.clear();
    }
    return true;
}

static rpc_dispatcher& link_of(ggml_backend_t backend) {
    return *static_cast<ggml_backend_rpc_context*>(backend->context)->dispatcher;
}

static void send_message(ggml_backend_t backend, std::string_view text, const ggml_tensor* tensor, std::string* reply) {
    rpc_dispatcher& link = link_of(backend);
    const std::lock_guard lock(link.graph_mutex);
    if (link.graph_uids[0].size() > kMostGraphs) {
        link.graph_uids.clear();
        link.send_async(kForgetGraphs, nullptr, 0);
    }
    const MessageHead head = {reply != nullptr, serialize_tensor(tensor)};
    const auto bytes = std::make_shared<std::string>(reinterpret_cast<const char*>(&head), sizeof head);
    bytes->append(text);
    link.send_async(kMessage, {bytes, bytes->data()}, bytes->size(), reply, 0);
}

static bool is_lost(ggml_backend_t backend) {
    rpc_dispatcher& link = link_of(backend);
    pollfd hung_up = {link.sock->descriptor(), POLLRDHUP, 0};
    if (!link.lost && poll(&hung_up, 1, 0) > 0) link.lost = true;
    return link.lost;
}

static void* find_calls(const char* name) {
    static RpcCalls calls = {
        [](ggml_backend_t backend) { return is_worker(link_of(backend)); },
        send_message,
        is_lost,
        [](const char* endpoint, ggml_backend_dev_t device, int threads, RpcHandler& serving) {
            handler = &serving;
            ggml_backend_rpc_start_server(endpoint, nullptr, threads, 1, &device);
        },
    };
    return strcmp(name, RpcCalls::kName) ? nullptr : &calls;
}

}  // namespace moe::rpc
