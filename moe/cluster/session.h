// What a worker holds for one server, and how it answers that server's messages.
#pragma once

#include "cluster/device.h"

namespace moe {

class Session {
public:
    struct Setup {
        Environment& environment;
        const ModelFiles& model;
        std::string version;         // that a server must have too
        std::function<bool()> gone;  // whether the server has left, or the worker is to stop
    };

    Session(Setup setup, Device& device, DeviceExperts& experts)
        : setup_(std::move(setup)), device_(device), experts_(experts) {}
    // Ends a batch that is under way.
    ~Session();

    bool opened() const { return opened_; }
    bool assigned() const { return index_.has_value(); }
    // Throws if it refuses. `tensor` may be null.
    Json receive(const Json& message, DeviceTensor* tensor);

private:
    Json open(const Json& message);
    void assign(const Json& message);
    bool load(DeviceTensor& tensor);
    void describe(const Json& message);
    void start(uint64_t kept_bytes);
    void begin(const Json& message);
    void end();
    void keep(uint64_t place, const DeviceTensor& tensor);
    void restore(uint64_t place, DeviceTensor& tensor);
    Json status(bool with_report);
    Streamer& streamer();

    const Setup setup_;
    Device& device_;
    DeviceExperts& experts_;
    bool opened_ = false, in_batch_ = false;

    std::optional<Index> index_;
    std::vector<TensorEntry> by_handle_;
    std::map<int, RouterNames> routers_;  // by layer
    std::vector<int32_t> token_ids_;
    std::map<uint64_t, std::string> kept_;
    uint64_t kept_bytes_ = 0, most_kept_bytes_ = 0;
    Streamer* streamer_ = nullptr;
};

}  // namespace moe
