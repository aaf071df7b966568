// A worker's end of one connection. It checks each command's size and right before it takes the bytes.
#pragma once

#include "cluster/blocking_lock.h"
#include "cluster/session.h"
#include "cluster/wire.h"
#include "engine/os/connection.h"

namespace moe {

class Host {
public:
    // A worker serves one peer at a time, so one that has not shown the model may neither idle nor linger.
    static constexpr uint64_t kStrangerPatienceNs = 4 * kSecond, kStrangerStayNs = 20 * kSecond;

    Host(Environment& environment, Connection& connection, Device& device, Session& session, Log log);

    // Until the connection ends. Returns why the worker ended it, or nothing if the peer left.
    std::string serve();

private:
    struct Left {};

    void serve_command(const wire::Head& head);
    std::string receive(uint64_t size);
    void reply(std::string_view bytes);
    void take_message(uint64_t size);
    void take_tensor(const wire::Head& head);
    uint64_t beat();

    Environment& environment_;
    Connection& connection_;
    Device& device_;
    Session& session_;
    const Log log_;
    BlockingLock sending_;
    bool greeted_ = false;
    uint64_t heard_at_ = 0;
    std::atomic<bool> busy_{false}, known_{false}, overstayed_{false};
    uint64_t strangers_ns_ = 0;  // the beat's own
};

}  // namespace moe
