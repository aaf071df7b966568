// Takes upstream's commands for a worker through a Link. Upstream would abort when its connection breaks.
#pragma once

namespace moe::rpc {

constexpr size_t kMostGraphs = 64;  // that a worker keeps. Upstream's 1,024 could take gigabytes

static_assert(wire::kSetTensor == RPC_CMD_SET_TENSOR && wire::kHello == RPC_CMD_HELLO &&
              RPC_CMD_COUNT <= wire::kForgetGraphs);

// Null for a stock server.
static Link* link_of(rpc_dispatcher& dispatcher) {
    Peer& peer = dispatcher.moe_peer;
    std::call_once(peer.looked_at, [&] {
        const NativeSocket socket = native_socket(*dispatcher.sock);
        if (dispatcher.flags & wire::kWorkerFlag)
            peer.link = std::make_unique<Link>(system_environment(), share_socket(socket));
        else
            set_socket_patience(socket, 0);  // it has greeted in time, and gives no sign while it computes
    });
    return peer.link.get();
}

static bool converse(Link& link, const rpc_dispatcher::rpc_msg& message) {
    std::string_view head(static_cast<const char*>(message.input.get()), message.input_size);
    std::string_view body(static_cast<const char*>(message.payload), message.payload_size);
    if (message.cmd == RPC_CMD_SET_TENSOR && body.empty()) {
        body = head.substr(sizeof(rpc_tensor) + sizeof(wire::SetAt));
        head.remove_suffix(body.size());
    }
    if (!message.output) return link.send(message.cmd, head, body);
    if (message.cmd == wire::kMessage)
        return link.ask(message.cmd, head, body, *static_cast<std::string*>(message.output));
    return link.ask(message.cmd, head, body, message.output, message.output_size);
}

// Enough for ggml to go on until somebody asks whether the link is lost.
static void make_up_reply(const rpc_dispatcher::rpc_msg& message) {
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

static bool exchange(rpc_dispatcher& dispatcher, const void* queued) {
    Link* const link = link_of(dispatcher);
    if (!link) return false;
    const auto& message = *static_cast<const rpc_dispatcher::rpc_msg*>(queued);
    if (!converse(*link, message) && message.output) make_up_reply(message);
    if (message.cmd == RPC_CMD_FREE_BUFFER) {  // the worker forgets them too
        const std::lock_guard lock(dispatcher.graph_mutex);
        dispatcher.graph_uids.clear();
    }
    return true;
}

static rpc_dispatcher& dispatcher_of(ggml_backend_t backend) {
    return *static_cast<ggml_backend_rpc_context*>(backend->context)->dispatcher;
}

static void send_message(ggml_backend_t backend, std::string_view text, const ggml_tensor* tensor, std::string* reply) {
    rpc_dispatcher& dispatcher = dispatcher_of(backend);
    const std::lock_guard lock(dispatcher.graph_mutex);
    if (dispatcher.graph_uids[0].size() > kMostGraphs) {
        dispatcher.graph_uids.clear();
        dispatcher.send_async(rpc_cmd(wire::kForgetGraphs), nullptr, 0);
    }
    const auto bytes = std::make_shared<std::string>(1, reply != nullptr);
    bytes->append(wire::bytes_of(serialize_tensor(tensor))).append(text);
    dispatcher.send_async(rpc_cmd(wire::kMessage), {bytes, bytes->data()}, bytes->size(), reply, 0);
}

static void* find_calls(const char* name) {
    static RpcCalls calls = {
        [](ggml_backend_t backend) { return link_of(dispatcher_of(backend)) != nullptr; },
        send_message,
        [](ggml_backend_t backend) { return link_of(dispatcher_of(backend))->lost(); },
        [](ggml_backend_t backend) -> std::atomic<bool>& { return dispatcher_of(backend).moe_peer.taken; },
        [](ggml_backend_t backend, Admission admit) -> std::unique_ptr<Device> {
            return std::make_unique<Server>(backend, std::move(admit));
        },
    };
    return strcmp(name, RpcCalls::kName) ? nullptr : &calls;
}

}  // namespace moe::rpc
