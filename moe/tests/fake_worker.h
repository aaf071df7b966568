// A worker on a virtual machine: the real Host and Session, a real streamer, and a device that is a few strings.
#pragma once

#include "cluster/host.h"
#include "tests/rig.h"
#include "tests/support.h"
#include "tests/virtual_machine.h"

namespace moe::test {

// One end of a pair. A cut link carries nothing, and tells neither end.
class Pipe final : public Connection {
public:
    struct Shared {
        std::string bytes[2];
        bool closed = false, cut = false;
        std::unique_ptr<Signal> changed;
    };

    Pipe(std::shared_ptr<Shared> shared, int end) : shared_(std::move(shared)), end_(end) {}
    ~Pipe() override { shut_down(); }

    bool send(const void* data, size_t size) override {
        if (!shared_->cut && !closed() && size) shared_->bytes[!end_].append(static_cast<const char*>(data), size);
        shared_->changed->notify();
        return !closed();
    }
    bool receive(void* data, size_t size) override {
        std::string& inbox = shared_->bytes[end_];
        for (size_t done = 0; done < size;) {
            shared_->changed->wait([&] { return !inbox.empty() || closed(); }, patience_ns_, 0);
            const size_t got = inbox.copy(static_cast<char*>(data) + done, size - done);
            if (got == 0) return false;
            inbox.erase(0, got);
            done += got;
        }
        return true;
    }
    void set_patience(uint64_t ns) override { patience_ns_ = ns; }
    bool hung_up() override { return closed(); }
    void shut_down() override {
        closed_here_ = true;
        shared_->closed |= !shared_->cut;
        shared_->changed->notify();
    }

private:
    bool closed() const { return closed_here_ || shared_->closed; }

    const std::shared_ptr<Shared> shared_;
    const int end_;
    uint64_t patience_ns_ = 3600 * kSecond;
    bool closed_here_ = false;
};

// A tensor's description is its number, from 1.
class FakeDevice final : public Device, DeviceTensor, public DeviceExperts {
public:
    static constexpr uint8_t kAsk = 1, kCompute = 10;  // the second takes as many seconds as its one byte says

    FakeDevice(VirtualMachine& machine, const ToyModel& model) : machine_(machine), model_(model) {
        tensors = {{"mask", std::string(64 * KiB, 0)}, {model.tensors[0].name, std::string(model.tensors[0].bytes, 0)}};
    }

    std::vector<std::pair<std::string, std::string>> tensors;
    int batches_open = 0;

    std::optional<Command> describe(uint8_t command) const override {
        if (command == wire::kHello || command == kAsk) return Command{0, 0, true};
        return command == kCompute ? std::optional(Command{1, 1, false}) : std::nullopt;
    }
    Reply carry_out(uint8_t command, std::string_view input) override {
        if (command != kCompute) return "here";
        machine_.pass(uint8_t(input.at(0)) * kSecond);
        return {};
    }
    void forget_graphs() override {}
    void finish() override {}
    size_t description_bytes() const override { return 1; }
    DeviceTensor* find(std::string_view description) override {
        require(uint8_t(description.at(0)) <= tensors.size(), "a message names a tensor outside its buffers");
        found_ = description[0] - 1;
        return description[0] ? this : nullptr;
    }
    uint64_t buffer_bytes() const override { return 0; }

    Offer offer(double, uint64_t) override { return {"toy", {}, 0, 0, 0, {}}; }
    std::string type_name(int type) const override { return std::to_string(type); }
    Streamer& start(const Index& index, const std::vector<TensorEntry>&, uint64_t, uint64_t) override {
        return *rig_.emplace(machine_, model_, index, settings_of({"SLOTS=50%", "PREFETCH=0"})).streamer;
    }
    void describe_router(int, const RouterNames&) override {}
    void begin_batch(Streamer::Batch batch) override {
        rig_->streamer->begin_batch(std::move(batch));
        ++batches_open;
    }
    std::string end_batch() override {
        --batches_open;
        return rig_->streamer->end_batch();
    }
    Report report() const override { return rig_->streamer->report(); }

private:
    std::string name() const override { return tensors[found_].first; }
    int type() const override { return 0; }
    uint64_t bytes() const override { return tensors[found_].second.size(); }
    std::string read() const override { return tensors[found_].second; }
    void write(uint64_t offset, std::string_view data) override {
        if (offset > bytes() || data.size() > bytes() - offset) abort();  // as ggml would
        data.copy(&tensors[found_].second[offset], data.size());
    }

    VirtualMachine& machine_;
    const ToyModel& model_;
    int found_ = 0;
    std::optional<Rig> rig_;
};

// It serves one connection.
struct FakeWorker {
    explicit FakeWorker(uint32_t seed = 0) : machine(seed) {
        machine.workers_block = true;
        files.shards = model.install(machine).shards;
        for (const TensorEntry& tensor : model.tensors) files.tensors[tensor.name] = tensor;
        shared->changed = machine.make_signal();
        thread = machine.start_worker("host", [this] {
            Pipe pipe(shared, 1);
            Session session({machine, files, "1.0", [&] { return pipe.hung_up(); }}, device, device);
            refusal = Host(machine, pipe, device, session, [](const std::string&) {}).serve();
            left_at_ns = machine.now_ns();
            return Worker::kUntilWoken;
        });
    }

    std::unique_ptr<Connection> connect() { return std::make_unique<Pipe>(shared, 0); }

    VirtualMachine machine;
    const ToyModel model{2, 8, 2, 1120};
    ModelFiles files;
    FakeDevice device{machine, model};
    const std::shared_ptr<Pipe::Shared> shared = std::make_shared<Pipe::Shared>();
    std::optional<std::string> refusal;  // once the connection has ended
    uint64_t left_at_ns = 0;
    std::unique_ptr<Worker> thread;
};

}  // namespace moe::test
