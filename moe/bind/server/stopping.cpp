// Compiled with -fno-access-control, for the queue's worker.
#include "bind/server/stopping.h"

#include "server-queue.h"

namespace moe {

std::unique_ptr<server_task_result> error_if_stopped(server_queue& queue) {
    const std::unique_lock lock(queue.mutex_tasks, std::try_to_lock);  // waking holds it for a whole load
    if (!lock || !queue.worker.stop) return nullptr;
    auto error = std::make_unique<server_task_result_error>();
    error->err_type = ERROR_TYPE_UNAVAILABLE;
    error->err_msg = "The server is stopping";
    return error;
}

}  // namespace moe
