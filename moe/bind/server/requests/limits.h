// What a request may hold: well above what agents send, and below what would cost the server its memory or its time.
// The limit of its bytes is the HTTP server's. Each function throws what the routes turn into a 400.
#pragma once

#include "json.h"
#include "server-http.h"

namespace moe {

// In place of the handler, unless the body is within the limits. It reads the bytes once, and copies none.
server_http_res_ptr answer_within_limits(const server_http_context::handler_t& handler, const server_http_req& request);

void check_tool_count(size_t count);
// `whose` names it in the message.
void check_schema(const common_json& schema, const std::string& whose);

}  // namespace moe
