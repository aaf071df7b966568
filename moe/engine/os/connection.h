// A stream of bytes to another machine.
#pragma once

#include <cstddef>
#include <cstdint>

namespace moe {

// One thread may send while another receives, and any may make the other calls.
class Connection {
public:
    virtual ~Connection() = default;

    // False once it is closed, or the peer has taken or sent nothing for as long as the patience lasts.
    virtual bool send(const void* data, size_t size) = 0;
    virtual bool receive(void* data, size_t size) = 0;
    // 0 is for ever.
    virtual void set_patience(uint64_t ns) = 0;
    // Does not wait.
    virtual bool hung_up() = 0;
    // Ends whatever waits on it, at both ends.
    virtual void shut_down() = 0;
};

}  // namespace moe
