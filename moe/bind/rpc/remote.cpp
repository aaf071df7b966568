#include "bind/rpc/remote.h"

#include <cstring>

#include "bind/ggml/devices.h"
#include "cluster/split.h"
#include "platform/platform.h"
#include "source_version.h"

namespace moe {

const char* protocol_version() {
    return PYMOE_SOURCE_VERSION;
}

const RpcCalls& rpc_calls() {
    ggml_backend_reg_t backend = ggml_backend_reg_by_name("RPC");
    if (!backend) throw Error("this build has no workers: build it with PYMOE_WORKERS=ON");
    return *static_cast<RpcCalls*>(ggml_backend_reg_get_proc_address(backend, RpcCalls::kName));
}

Capacity capacity_of(ggml_backend_dev_t device, int devices, const Settings& settings, double expert_bytes) {
    size_t free = 0, total = 0;
    if (!traits_of(device).unified) ggml_backend_dev_memory(device, &free, &total);
    return capacity_of(total, system_environment().memory().total, devices, settings, expert_bytes);
}

bool is_remote(ggml_backend_dev_t device) {
    ggml_backend_reg_t backend = ggml_backend_dev_backend_reg(device);
    return backend && strcmp(ggml_backend_reg_name(backend), "RPC") == 0;
}

Remote::Remote(ggml_backend_dev_t remote)
    : device(remote), address(ggml_backend_dev_description(remote)), backend_(ggml_backend_dev_init(remote, nullptr)) {
    if (!backend_) fail("it does not answer. Start pymoe worker there, or stop the other server that uses it");
}

std::string Remote::describe_loss() const {
    return "the worker at " + address + ": the connection is lost";
}

void Remote::fail(const std::string& cause) const {
    throw Error("the worker at " + address + ": " + cause);
}

void Remote::tell(const Json& message, const ggml_tensor* tensor) const {
    calls_.send(backend_.get(), text_of(message), tensor, nullptr);
}

void Remote::post(const Json& question, const ggml_tensor* tensor) {
    calls_.send(backend_.get(), text_of(question), tensor, &reply_);
}

Json Remote::answer() {
    ggml_backend_synchronize(backend_.get());
    if (reply_.empty()) fail("the connection is lost");
    Json reply;
    try {
        reply = parse_message(reply_);
    } catch (const Error&) {
        fail("its answer makes no sense");
    }
    if (reply.contains("error")) fail(reply["error"].is_string() ? reply["error"].get<std::string>() : "it refuses");
    return reply;
}

Json Remote::ask(const Json& question, const ggml_tensor* tensor) {
    post(question, tensor);
    return answer();
}

}  // namespace moe
