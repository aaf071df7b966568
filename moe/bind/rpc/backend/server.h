// cluster/device.h over upstream's RPC server. Its own loop is not used: that trusts a peer's sizes.
#pragma once

namespace moe::rpc {

constexpr uint64_t kLargestGraph = 256 * MiB;
constexpr const char* kNotThere = "a command names something that is not there";

class Server final : public Device, DeviceTensor {
public:
    Server(ggml_backend_t backend, Admission admit)
        : backend_(backend), admit_(std::move(admit)), gate_{*backend, this} {
        gate_.backend.iface.graph_compute = [](ggml_backend_t gate, ggml_cgraph* graph) {
            reinterpret_cast<Gate*>(gate)->server->compute(graph);
            return GGML_STATUS_SUCCESS;  // or upstream would abort
        };
        add(RPC_CMD_GET_ALIGNMENT, &rpc_server::get_alignment, true);
        add(RPC_CMD_GET_MAX_SIZE, &rpc_server::get_max_size, true);
        add(RPC_CMD_GET_DEVICE_MEMORY, &rpc_server::get_device_memory, true);
        add(RPC_CMD_GET_ALLOC_SIZE, &rpc_server::get_alloc_size, true);
        add(RPC_CMD_ALLOC_BUFFER, &rpc_server::alloc_buffer);
        add(RPC_CMD_BUFFER_GET_BASE, &rpc_server::buffer_get_base);
        add(RPC_CMD_FREE_BUFFER, &rpc_server::free_buffer);
        add(RPC_CMD_BUFFER_CLEAR, &rpc_server::buffer_clear);
        add(RPC_CMD_INIT_TENSOR, &rpc_server::init_tensor);
        add(RPC_CMD_MEMSET_TENSOR, &rpc_server::memset_tensor);
        add(RPC_CMD_GET_TENSOR, &rpc_server::get_tensor);
        add(RPC_CMD_GET_TENSOR_2D, &rpc_server::get_tensor_2d);
        add(RPC_CMD_COPY_TENSOR, &rpc_server::copy_tensor);
        add(RPC_CMD_GRAPH_RECOMPUTE, &rpc_server::graph_recompute);
        add(RPC_CMD_GRAPH_COMPUTE, &rpc_server::graph_compute);
        add(RPC_CMD_SET_TENSOR_2D, &rpc_server::set_tensor_2d);
        served_[RPC_CMD_DEVICE_COUNT] = {{0, 0, true},
                                         [](std::string_view) { return as_reply(rpc_msg_device_count_rsp{1}); }};
        served_[RPC_CMD_HELLO] = {{sizeof(rpc_msg_hello_req), sizeof(rpc_msg_hello_req), true},
                                  [this](std::string_view) {
                                      rpc_msg_hello_rsp response = {};
                                      server_.hello(response);
                                      response.flags |= wire::kWorkerFlag;
                                      return as_reply(response);
                                  }};
    }

    std::optional<Command> describe(uint8_t command) const override {
        const auto found = served_.find(command);
        return found == served_.end() ? std::nullopt : std::optional(found->second.command);
    }

    Reply carry_out(uint8_t command, std::string_view input) override {
        if (command == RPC_CMD_FREE_BUFFER) forget_graphs();
        fresh_ = command == RPC_CMD_GRAPH_COMPUTE;
        Reply reply = served_.at(command).run(input);
        if (refusal_) std::rethrow_exception(refusal_);
        return reply;
    }

    void forget_graphs() override {
        finish();
        server_.stored_graphs[0].clear();
    }
    void finish() override { ggml_backend_synchronize(backend_); }

    size_t description_bytes() const override { return sizeof(rpc_tensor); }
    DeviceTensor* find(std::string_view description) override {
        const auto described = wire::plain_from<rpc_tensor>(description);
        if (!described.id) return nullptr;
        found_ = tensor_of(described);
        finish();
        return this;
    }
    uint64_t buffer_bytes() const override {
        uint64_t bytes = 0;
        for (ggml_backend_buffer_t buffer : server_.buffers) bytes += ggml_backend_buffer_get_size(buffer);
        return bytes;
    }

private:
    struct Served {
        Command command;
        std::function<Reply(std::string_view)> run;
    };
    // The backend as upstream's server sees it, so that a graph comes here before it runs.
    struct Gate {
        ggml_backend backend;
        Server* server;
    };

    template <class Plain>
    static Reply as_reply(const Plain& value) {
        return std::string(wire::bytes_of(value));
    }
    static Reply as_reply(const std::vector<uint8_t>& bytes) { return std::string(bytes.begin(), bytes.end()); }

    template <class Input, class Response>
    void add(rpc_cmd command, bool (rpc_server::*call)(const Input&, Response&), bool is_question = false) {
        served_[command] = {{sizeof(Input), sizeof(Input), is_question}, [this, call](std::string_view bytes) {
                                Response response = {};
                                require((server_.*call)(checked(wire::plain_from<Input>(bytes)), response), kNotThere);
                                return as_reply(response);
                            }};
    }
    template <class Input>
    void add(rpc_cmd command, bool (rpc_server::*call)(const Input&)) {
        served_[command] = {{sizeof(Input), sizeof(Input), false}, [this, call](std::string_view bytes) {
                                require((server_.*call)(checked(wire::plain_from<Input>(bytes))), kNotThere);
                                return Reply();
                            }};
    }
    void add(rpc_cmd command, bool (rpc_server::*call)(const std::vector<uint8_t>&)) {
        served_[command] = {{0, kLargestGraph, false}, [this, call](std::string_view bytes) {
                                require((server_.*call)({bytes.begin(), bytes.end()}), kNotThere);
                                return Reply();
                            }};
    }

    // Upstream checks these against the buffer, and ggml then aborts if they overrun the tensor.
    template <class Input>
    Input checked(const Input& input) {
        if constexpr (std::is_same_v<Input, rpc_msg_get_tensor_req> ||
                      std::is_same_v<Input, rpc_msg_memset_tensor_req>) {
            const uint64_t room = ggml_nbytes(tensor_of(input.tensor));
            require(input.offset <= room && input.size <= room - input.offset, "a message runs past its tensor");
        }
        if constexpr (std::is_same_v<Input, rpc_msg_get_alloc_size_req>) {
            require_shape(input.tensor);
            for (const rpc_tensor& source : input.srcs) {
                if (source.id) require_shape(source);
            }
        }
        return input;
    }

    // ggml aborts on a row that is no whole number of blocks, and reads a name up to its zero.
    static void require_shape(const rpc_tensor& described) {
        const int64_t block = described.type < GGML_TYPE_COUNT ? ggml_blck_size(ggml_type(described.type)) : 0;
        require(block && described.ne[0] % block == 0 && described.op < GGML_OP_COUNT &&
                    memchr(described.name, 0, sizeof described.name),
                "a message describes an impossible tensor");
    }

    ggml_tensor* tensor_of(const rpc_tensor& described) {
        require_shape(described);
        ggml_reset(scratch_.get());
        ggml_tensor* tensor = server_.deserialize_tensor(scratch_.get(), &described);
        require(tensor && tensor->buffer, "a message names a tensor outside its buffers");
        return tensor;
    }

    void compute(ggml_cgraph* graph) try {
        for (int i = 0; i < graph->n_nodes; ++i)
            require(graph->nodes[i] && !is_custom(graph->nodes[i]), "a graph has a node that cannot run here");
        admit_(graph, fresh_);
        require(ggml_backend_graph_compute_async(backend_, graph) == GGML_STATUS_SUCCESS, "its device has failed");
    } catch (const std::exception&) {
        refusal_ = std::current_exception();
    }

    // The tensor that was found last.
    std::string name() const override { return found_->name; }
    int type() const override { return found_->type; }
    uint64_t bytes() const override { return ggml_nbytes(found_); }
    void write(uint64_t offset, std::string_view data) override {
        ggml_backend_tensor_set(found_, data.data(), offset, data.size());
    }
    std::string read() const override {
        std::string data(bytes(), 0);
        ggml_backend_tensor_get(found_, data.data(), 0, data.size());
        return data;
    }

    const ggml_backend_t backend_;
    const Admission admit_;
    Gate gate_;
    rpc_server server_{{&gate_.backend}, nullptr};
    std::map<uint8_t, Served> served_;
    const ggml_context_ptr scratch_{ggml_init({ggml_tensor_overhead(), nullptr, true})};
    ggml_tensor* found_ = nullptr;
    bool fresh_ = false;
    std::exception_ptr refusal_;
};

}  // namespace moe::rpc
