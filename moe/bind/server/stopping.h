// A server that stops leaves its requests unanswered, and would neither end nor save until their clients gave up.
#pragma once

#include <memory>

struct server_queue;
struct server_task_result;

namespace moe {

// For a request that has waited for a result: an error once the queue's loop has ended, and until then null.
std::unique_ptr<server_task_result> error_if_stopped(server_queue& queue);

}  // namespace moe
