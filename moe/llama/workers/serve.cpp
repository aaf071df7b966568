// The worker's process: upstream's RPC server, with a session for each server that connects.
#include <poll.h>
#include <signal.h>
#include <sys/socket.h>

#include <condition_variable>
#include <cstring>
#include <filesystem>

#include "ggml/machines.h"
#include "include/server_calls.h"
#include "llama/workers/session.h"
#include "os/system.h"

namespace moe {
namespace {

constexpr auto kStoppingTime = std::chrono::seconds(4);

void say(const std::string& line) {
    fprintf(stderr, "moe-stream: %s\n", line.c_str());
}

class Handler : public RpcHandler {
public:
    Handler(WorkerSession::Setup setup, std::string endpoint)
        : setup_(std::move(setup)), endpoint_(std::move(endpoint)) {}

    ggml_backend_dev_t device() const { return setup_.device; }

    void listening() override {
        say("a worker on " + std::string(ggml_backend_dev_name(device())) + ", listening on " + endpoint_);
    }

    void connected(int socket, ggml_backend_t backend) override {
        const std::lock_guard lock(mutex_);
        socket_ = socket;
        session_.emplace(setup_, backend, [socket] {
            pollfd hung_up = {socket, POLLRDHUP, 0};
            return poll(&hung_up, 1, 0) > 0;
        });
    }

    void disconnected(const std::string& refusal) noexcept override {
        if (!refusal.empty()) say("refusing a server: " + refusal);
        const bool served = session_->assigned();
        session_.reset();
        if (served) say("the server has gone, and its layers are freed");
        const std::lock_guard lock(mutex_);
        socket_ = -1;
        left_.notify_all();
    }

    bool knows_client() const override { return session_->opened(); }

    std::string receive(std::string_view message, ggml_tensor* tensor, uint64_t buffer_bytes,
                        bool wants_reply) override {
        try {
            return text_of(session_->receive(Json::parse(message), tensor, buffer_bytes));
        } catch (const std::exception& error) {
            if (!wants_reply) throw;
            say(std::string("telling the server: ") + error.what());
            return text_of({{"error", error.what()}});
        }
    }

    void admit(ggml_cgraph* graph, bool fresh) override { session_->admit(graph, fresh); }

    // Ending the session saves the hot set.
    [[noreturn]] void stop() {
        std::unique_lock lock(mutex_);
        if (socket_ >= 0) shutdown(socket_, SHUT_RDWR);
        left_.wait_for(lock, kStoppingTime, [this] { return socket_ < 0; });
        _exit(0);
    }

private:
    const WorkerSession::Setup setup_;
    const std::string endpoint_;
    std::optional<WorkerSession> session_;
    std::mutex mutex_;
    std::condition_variable left_;
    int socket_ = -1;
};

WorkerSession::Setup set_up(const std::string& model, const std::string& device, int threads) {
    WorkerSession::Setup setup{{}, {}, parse_settings(process_variables()), nullptr, threads, say};
    if (!setup.settings.slots) throw Error("a worker needs ONEBIT_MOE_SLOTS");
    require_shareable(setup.settings);
    if (!setup.settings.stats_file.empty())
        open_output(system_environment(), "ONEBIT_MOE_STATS", setup.settings.stats_file);
    for (const std::string& shard : shard_paths(model)) {
        if (shard == model || std::filesystem::exists(shard)) setup.shard_names.push_back(shard);
    }
    const Header header = read_shards(setup.shard_names);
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

}  // namespace

int run_worker(const std::string& model, const std::string& endpoint, const std::string& device, int threads) try {
    static sigset_t stopping;
    for (const int number : {SIGINT, SIGTERM, SIGHUP}) sigaddset(&stopping, number);
    pthread_sigmask(SIG_BLOCK, &stopping, nullptr);
    ggml_log_set(
        [](ggml_log_level level, const char* text, void*) {
            const bool trouble = level == GGML_LOG_LEVEL_WARN || level == GGML_LOG_LEVEL_ERROR;
            if (trouble && !strstr(text, "peer closed")) fputs(text, stderr);
        },
        nullptr);
    ggml_backend_load_all();

    static Handler handler(set_up(model, device, threads), endpoint);
    std::thread([] {
        int number;
        sigwait(&stopping, &number);
        handler.stop();
    }).detach();
    rpc_calls().serve(endpoint.c_str(), handler.device(), threads, handler);
    say("cannot listen on " + endpoint + ": is the port taken, or the address not this machine's?");
    return 1;
} catch (const std::exception& error) {
    say(error.what());
    return 2;
}

}  // namespace moe
