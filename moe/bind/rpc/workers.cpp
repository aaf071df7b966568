#include "bind/rpc/workers.h"

#include <cstring>
#include <numeric>

#include "llama-model.h"
#include "platform/platform.h"

namespace moe {
namespace {

constexpr uint64_t kReportEveryNs = kSecond / 4;

bool is_worker(const llama_device& each) {
    return is_remote(each.dev) && Remote(each.dev).is_worker();
}

// ggml keeps an RPC device's alignment and limits for as long as the process lives.
bool has_changed(const std::string& address, const std::string& device) {
    static std::mutex mutex;
    static std::map<std::string, std::string> first_seen;
    const std::lock_guard lock(mutex);
    return first_seen.try_emplace(address, device).first->second != device;
}

}  // namespace

std::shared_ptr<Workers> Workers::open(const llama_model& model, const ModelFiles& files) {
    const auto remote = [](const llama_device& each) { return is_remote(each.dev); };
    if (std::none_of(model.devices.begin(), model.devices.end(), remote)) return nullptr;
    const Json hello = {
        {"do", "open"}, {"version", protocol_version()}, {"tensors", fingerprint(system_environment(), files)}};
    const auto opened = std::make_shared<Workers>();
    for (const llama_device& each : model.devices) {
        if (!remote(each)) continue;
        Worker& worker = opened->workers_.emplace_back(each.dev);
        if (!worker.link.is_worker()) worker.link.fail("it is a stock RPC server: run pymoe worker there instead");
        worker.offer = worker.link.ask(hello);
        if (has_changed(worker.link.address, worker.offer.device))
            worker.link.fail("it has come back with another device: restart the server");
    }
    return opened;
}

Workers::~Workers() {
    for (const Worker& worker : workers_) {
        if (takes_) worker.link.taken() = false;
    }
}

bool Workers::are_among(const llama_model& model) {
    return std::any_of(model.devices.begin(), model.devices.end(), is_worker);
}

bool Workers::are_taken(const llama_model& model) {
    return std::any_of(model.devices.begin(), model.devices.end(),
                       [](const llama_device& each) { return is_remote(each.dev) && Remote(each.dev).taken(); });
}

bool Workers::leave_out(llama_model& model) {
    const size_t before = model.devices.size();
    model.devices.erase(std::remove_if(model.devices.begin(), model.devices.end(), is_worker), model.devices.end());
    return model.devices.size() < before;
}

void Workers::assign(const ModelFiles& files, StreamedWeights::Placeholders& placeholders, int top_k, bool dry) {
    for (Worker& worker : workers_) {
        ggml_backend_buffer_type_t type = ggml_backend_dev_buffer_type(worker.link.device);
        worker.empty_buffer.reset(type ? ggml_backend_buft_alloc_buffer(type, dry ? 0 : 256) : nullptr);
        if (!worker.empty_buffer) worker.link.fail("it is out of memory");
        ggml_backend_buffer_set_usage(worker.empty_buffer.get(), GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
        std::vector<TensorEntry> entries;
        std::vector<std::string> names;
        for (const auto& [name, tensor] : placeholders) {
            if (device_for(*expert_block(name)) != worker.link.device) continue;
            tensor->flags |= kRemoteFlag;
            tensor->op_params[GGML_EXPERT_STREAM_AT] = int32_t(names.size());
            tensor->buffer = worker.empty_buffer.get();
            if (!dry) tensor->data = ggml_backend_buffer_get_base(tensor->buffer);
            entries.push_back(files.tensors.at(name));
            names.push_back(name);
        }
        for (const std::string& name : names) placeholders.erase(name);
        worker.index.emplace(files.shards, entries, top_k);
        if (!dry) worker.link.ask({{"do", "assign"}, {"tensors", names}, {"top_k", top_k}});
    }
    takes_ = !dry;
    for (const Worker& worker : workers_) {
        if (takes_) worker.link.taken() = true;
    }
}

Workers::Worker* Workers::holder_of(const ggml_tensor* tensor) {
    ggml_backend_dev_t device = ggml_backend_buft_get_device(ggml_backend_buffer_get_type(tensor->buffer));
    for (Worker& worker : workers_) {
        if (device && is_remote(device) && worker.link.address == ggml_backend_dev_description(device)) return &worker;
    }
    return nullptr;
}

bool Workers::load(const ggml_tensor* weight) {
    Worker* const worker = weight->buffer ? holder_of(weight) : nullptr;
    const std::lock_guard held(exchanging_);
    return worker && worker->link.ask({{"do", "load"}}, weight).value("loaded", false);
}

void Workers::describe_router(int block, const RouterNames& names) {
    for (Worker& worker : workers_) {
        if (worker.index->layer_of_block(block) >= 0)
            worker.link.tell({{"do", "router"}, {"block", block}, {"names", names}});
    }
}

void Workers::start(uint64_t kept_bytes) {
    if (started_) return;
    const std::lock_guard held(exchanging_);
    for (Worker& worker : workers_) {
        const Shape shape = worker.link.ask({{"do", "start"}, {"kept_bytes", kept_bytes}});
        const auto unknown = [&](int bank) { return bank < 0 || bank >= int(shape.capacity.size()); };
        if (shape.layers() != int(worker.index->layers.size()) ||
            std::any_of(shape.bank_of_layer.begin(), shape.bank_of_layer.end(), unknown))
            worker.link.fail("its answer makes no sense");
        worker.shape = shape;
    }
    started_ = true;
}

void Workers::run(const Streamer::Batch& batch, const std::function<Stage(const Index&)>& stage,
                  const std::function<void()>& compute) {
    const std::lock_guard held(exchanging_);
    if (const std::string cause = loss(); !cause.empty()) throw Error(cause);
    Json begin = {{"do", "begin"}, {"tokens", batch.tokens}, {"decode", batch.decode}, {"dry", batch.dry}};
    if (batch.guest) begin["guest"] = true;
    if (batch.token_ids && !batch.stage) begin["ids"] = std::vector(batch.token_ids, batch.token_ids + batch.tokens);
    for (Worker& worker : workers_) {
        if (batch.stage) {
            const Stage own = stage(*worker.index);
            begin["stage"] = {own.first,          own.end,           own.read_until, batch.stage->tokens,
                              batch.stage->later, batch.stage->opens};
        }
        worker.link.tell(begin);
    }
    std::exception_ptr failure;
    const auto attempt = [&](const auto& action) {
        try {
            action();
        } catch (...) {
            failure = failure ? failure : std::current_exception();
        }
    };
    attempt(compute);
    const uint64_t now = system_environment().now_ns();
    const bool report = now - reported_at_ > kReportEveryNs;
    if (report) reported_at_ = now;
    for (Worker& worker : workers_) worker.link.post({{"do", "end"}, {"report", report}});
    for (Worker& worker : workers_) attempt([&] { take_status(worker); });
    if (failure) std::rethrow_exception(failure);
}

void Workers::take_status(Worker& worker) {
    const Json status = worker.link.answer();
    try {
        if (status.at("capacity").size() == worker.shape.capacity.size())
            status["capacity"].get_to(worker.shape.capacity);
        const std::lock_guard lock(notes_mutex_);
        if (status.contains("report")) worker.report = unpack_report(status["report"]);
    } catch (const Json::exception&) {
        worker.link.fail("its answer makes no sense");
    }
}

PausedGraph::Shelf Workers::shelf(size_t micro_batch) {
    return {[this](const ggml_tensor* tensor) { return holder_of(tensor) != nullptr; },
            [this, micro_batch](const ggml_tensor* tensor, size_t place, uint64_t, bool back) {
                const Json message = {{"do", back ? "restore" : "keep"}, {"place", micro_batch << 20 | place}};
                holder_of(tensor)->link.tell(message, tensor);
            }};
}

bool Workers::lack_slots() const {
    return std::any_of(workers_.begin(), workers_.end(), [&](const Worker& worker) {
        const std::vector<int>& slots = worker.shape.capacity;
        return std::accumulate(slots.begin(), slots.end(), 0) < worker.index->total_experts();
    });
}

std::string Workers::loss() const {
    for (const Worker& worker : workers_) {
        if (worker.link.lost()) return worker.link.describe_loss();
    }
    return "";
}

uint64_t Workers::waited_ns() const {
    const std::lock_guard lock(notes_mutex_);
    double waited_ms = 0;
    for (const Worker& worker : workers_) waited_ms += worker.report ? worker.report->counter("wait_ms") : 0;
    return uint64_t(std::clamp(waited_ms, 0.0, 1e12) * kMillisecond);
}

std::map<std::string, Report> Workers::reports() {
    const std::unique_lock held(exchanging_, std::try_to_lock);
    std::map<std::string, Report> all;
    for (Worker& worker : workers_) {
        try {
            if (held && started_) worker.link.post({{"do", "report"}}), take_status(worker);
        } catch (const Error&) {  // the last one stands
        }
        const std::lock_guard lock(notes_mutex_);
        if (worker.report) all[worker.link.address] = *worker.report;
    }
    return all;
}

}  // namespace moe
