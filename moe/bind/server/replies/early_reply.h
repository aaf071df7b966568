// A load can outlast a client's patience, so a stream of the agents' three APIs gets its headers without it. A whole
// reply waits, since its status is all that tells its client of an error.
#pragma once

#include <optional>

#include "json.h"
#include "server-http.h"

struct server_context;
struct server_routes;

namespace moe {

// The name of the model that a request has to wait for, if it has to.
using AwaitedModel = std::function<std::optional<std::string>(const common_json& request)>;
// Upstream's, which turns a handler's exceptions into answers.
using Guard = std::function<server_http_context::handler_t(server_http_context::handler_t)>;

// Call it before the routes are registered.
void reply_while_loading(server_routes& routes, const Guard& guard, const AwaitedModel& awaited);
// Whether a request would wait for the model to wake. inside/ defines it.
bool is_asleep(const server_context& server);

}  // namespace moe
