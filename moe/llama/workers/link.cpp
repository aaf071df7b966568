#include "llama/workers/link.h"

#include <cstring>

namespace moe {
namespace {

std::mutex failure_mutex;
std::string failure;

}  // namespace

bool is_remote(ggml_backend_dev_t device) {
    ggml_backend_reg_t backend = ggml_backend_dev_backend_reg(device);
    return backend && strcmp(ggml_backend_reg_name(backend), "RPC") == 0;
}

Link::Link(ggml_backend_dev_t remote)
    : device(remote), address(ggml_backend_dev_description(remote)), backend_(ggml_backend_dev_init(remote, nullptr)) {
    if (!backend_) fail("it does not answer. Start pymoe worker there, or stop the other server that uses it");
}

std::string Link::describe_loss() const {
    return "the worker at " + address + ": the connection is lost";
}

void Link::fail(const std::string& cause) const {
    const std::lock_guard lock(failure_mutex);
    throw Error(failure = "the worker at " + address + ": " + cause);
}

std::string Link::last_failure() {
    const std::lock_guard lock(failure_mutex);
    return std::exchange(failure, "");
}

void Link::tell(const Json& message, const ggml_tensor* tensor) const {
    calls_.send(backend_.get(), text_of(message), tensor, nullptr);
}

void Link::post(const Json& question, const ggml_tensor* tensor) {
    calls_.send(backend_.get(), text_of(question), tensor, &reply_);
}

Json Link::answer() {
    ggml_backend_synchronize(backend_.get());
    if (reply_.empty()) fail("the connection is lost");
    Json reply = Json::parse(reply_, nullptr, false);
    if (!reply.is_object()) fail("its answer makes no sense");
    if (reply.contains("error")) fail(reply["error"].is_string() ? reply["error"].get<std::string>() : "it refuses");
    return reply;
}

Json Link::ask(const Json& question, const ggml_tensor* tensor) {
    post(question, tensor);
    return answer();
}

}  // namespace moe
