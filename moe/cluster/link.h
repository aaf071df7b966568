// A server's end of the connection to a worker. While it is idle it pings, so that each side learns of the other's end.
#pragma once

#include "cluster/blocking_lock.h"
#include "cluster/wire.h"
#include "engine/os/connection.h"

namespace moe {

class Link {
public:
    // After the greeting.
    Link(Environment& environment, std::unique_ptr<Connection> connection);
    ~Link();

    // Each is false if the link is lost, as it then stays. A command's bytes come in two parts.

    bool send(uint8_t command, std::string_view head, std::string_view body = {});
    // The reply must have that size.
    bool ask(uint8_t command, std::string_view head, std::string_view body, void* reply, size_t size);
    bool ask(uint8_t command, std::string_view head, std::string_view body, std::string& reply);

    // It does not wait, and any thread may ask.
    bool lost();

private:
    template <class Exchange>
    bool exclusively(Exchange exchange);
    bool put(uint8_t command, std::string_view head, std::string_view body);
    std::optional<uint64_t> await_reply();
    uint64_t ping();

    Environment& environment_;
    const std::unique_ptr<Connection> connection_;
    BlockingLock exchanging_;
    std::atomic<uint64_t> used_at_;
    std::atomic<bool> lost_{false};
    std::unique_ptr<Worker> pinger_;
};

}  // namespace moe
