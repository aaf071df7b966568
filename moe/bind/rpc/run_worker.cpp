// The worker's process: one server at a time, each with a session of its own.
#include <condition_variable>
#include <cstring>

#include "bind/llama/calls.h"
#include "bind/llama/header.h"
#include "bind/llama/plan/machines.h"
#include "bind/rpc/remote.h"
#include "bind/rpc/worker_experts.h"
#include "cluster/host.h"
#include "engine/io/unfinished.h"
#include "platform/platform.h"

namespace moe {
namespace {

constexpr auto kStoppingTime = std::chrono::seconds(4);

void say(const std::string& line) {
    fprintf(stderr, "moe-stream: %s\n", line.c_str());
}

// The connection that is being served, for whoever stops the worker.
class Door {
public:
    void set(Connection* connection) {
        const std::lock_guard lock(mutex_);
        connection_ = connection;
        changed_.notify_all();
    }

    // Ending the session saves the hot set.
    void close() {
        std::unique_lock lock(mutex_);
        if (connection_) connection_->shut_down();
        changed_.wait_for(lock, kStoppingTime, [this] { return !connection_; });
    }

private:
    std::mutex mutex_;
    std::condition_variable changed_;
    Connection* connection_ = nullptr;
};

WorkerExperts::Setup set_up(const std::string& model, const std::string& device, int threads) {
    WorkerExperts::Setup setup{{}, {}, parse_settings(process_variables()), nullptr, threads, say};
    if (!setup.settings.slots) throw Error("a worker needs ONEBIT_MOE_SLOTS");
    require_shareable(setup.settings);
    if (!setup.settings.stats_file.empty())
        open_output(system_environment(), "ONEBIT_MOE_STATS", setup.settings.stats_file);
    for (const std::string& shard : shard_paths(model)) {
        if (shard == model || system_environment().exists(shard)) setup.shard_names.push_back(shard);
    }
    const Header header = read_shards(setup.shard_names);
    require_finished(system_environment(), header.shards, header.tensors);
    if (header.index().layers.empty()) throw Error(model + " has no routed experts");
    setup.model.shards = header.shards;
    for (const TensorEntry& tensor : header.tensors) setup.model.tensors[tensor.name] = tensor;

    const std::vector<ggml_backend_dev_t> gpus = default_gpus();
    setup.device = !device.empty() ? ggml_backend_dev_by_name(device.c_str())
                   : gpus.empty()  ? ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU)
                                   : gpus[0];
    if (!setup.device) throw Error("there is no device " + device);
    return setup;
}

ggml_backend_ptr start_backend(ggml_backend_dev_t device, int threads) {
    ggml_backend_ptr backend(ggml_backend_dev_init(device, nullptr));
    if (!backend) throw Error(format("cannot start %s", ggml_backend_dev_name(device)));
    const auto set_threads = reinterpret_cast<ggml_backend_set_n_threads_t>(
        ggml_backend_reg_get_proc_address(ggml_backend_dev_backend_reg(device), "ggml_backend_set_n_threads"));
    if (set_threads) set_threads(backend.get(), threads);
    return backend;
}

// Whether the peer had layers here.
bool serve(Connection& connection, const WorkerExperts::Setup& setup, ggml_backend_t backend) {
    WorkerExperts experts(setup);
    const std::unique_ptr<Device> device =
        rpc_calls().serve(backend, [&](ggml_cgraph* graph, bool fresh) { experts.admit(graph, fresh); });
    Session session({system_environment(), setup.model, protocol_version(), [&] { return connection.hung_up(); }},
                    *device, experts);
    const std::string refusal = Host(system_environment(), connection, *device, session, say).serve();
    if (!refusal.empty()) say("refusing a server: " + refusal);
    return session.assigned();
}

}  // namespace

int run_worker(const std::string& model, const std::string& endpoint, const std::string& device, int threads) try {
    const auto door = std::make_shared<Door>();
    call_on_stop([door] { door->close(); });
    ggml_log_set(
        [](ggml_log_level level, const char* text, void*) {
            if (level == GGML_LOG_LEVEL_WARN || level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
        },
        nullptr);
    ggml_backend_load_all();
    rpc_calls();
    const WorkerExperts::Setup setup = set_up(model, device, threads);
    const ggml_backend_ptr backend = start_backend(setup.device, threads);

    std::unique_ptr<Listener> listener;
    try {
        const size_t colon = endpoint.rfind(':');
        listener = listen_on(endpoint.substr(0, colon), std::stoi(endpoint.substr(colon + 1)));
    } catch (const Error& error) {
        say("cannot listen on " + endpoint + " (" + error.what() +
            "): is the port taken, or the address not this machine's?");
        return 1;
    }
    say("a worker on " + std::string(ggml_backend_dev_name(setup.device)) + ", listening on " + endpoint);
    for (;;) {
        const std::unique_ptr<Connection> connection = listener->accept();
        door->set(connection.get());
        if (serve(*connection, setup, backend.get())) say("the server has gone, and its layers are freed");
        door->set(nullptr);
    }
} catch (const std::exception& error) {
    say(error.what());
    return 2;
}

}  // namespace moe
