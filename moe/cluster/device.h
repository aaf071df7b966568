// The ports to the device that a worker serves, for as long as one server is connected.
// Whatever a call throws ends the connection, unless the server waits for a reply that can carry it.
#pragma once

#include "cluster/protocol.h"
#include "engine/stream/streamer.h"

namespace moe {

// In one of the server's buffers. The bytes that a call names lie within it.
class DeviceTensor {
public:
    virtual ~DeviceTensor() = default;

    virtual std::string name() const = 0;
    virtual int type() const = 0;
    virtual uint64_t bytes() const = 0;
    virtual void write(uint64_t offset, std::string_view data) = 0;
    virtual std::string read() const = 0;
};

// ggml's own commands, and the memory that they manage.
class Device {
public:
    struct Command {
        uint64_t least_bytes, most_bytes;
        bool is_question;  // about the device, which anyone may ask
    };

    using Reply = std::optional<std::string>;

    virtual ~Device() = default;

    // Nothing for one that is not served.
    virtual std::optional<Command> describe(uint8_t command) const = 0;
    // Returns the reply, if the command has one.
    virtual Reply carry_out(uint8_t command, std::string_view input) = 0;
    virtual void forget_graphs() = 0;
    // Waits for the graphs that are running.
    virtual void finish() = 0;

    virtual size_t description_bytes() const = 0;
    // Null if the description is of none. It is good until the next call.
    virtual DeviceTensor* find(std::string_view description) = 0;
    virtual uint64_t buffer_bytes() const = 0;
};

// The streaming of experts on that device.
class DeviceExperts {
public:
    virtual ~DeviceExperts() = default;

    // All but its blocks. `buffer_bytes` are what the server has allocated there.
    virtual Offer offer(double expert_bytes, uint64_t buffer_bytes) = 0;
    virtual std::string type_name(int type) const = 0;
    // A graph names each tensor by its place in `by_handle`. The slots leave room for `other_bytes` besides the
    // buffers.
    virtual Streamer& start(const Index& index, const std::vector<TensorEntry>& by_handle, uint64_t buffer_bytes,
                            uint64_t other_bytes) = 0;

    // Only once it has started.
    virtual void describe_router(int layer, const RouterNames& names) = 0;
    virtual void begin_batch(Streamer::Batch batch) = 0;
    virtual std::string end_batch() = 0;
    virtual Report report() const = 0;
};

}  // namespace moe
