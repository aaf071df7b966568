// include/copy_queue.h on Vulkan's transfer queue, and on a second for downloads where the device has one. Compiled
// into the Vulkan backend.
#include <deque>
#include <map>
#include <thread>

#include "backends/copy_order.h"
#include "backends/or_nothing.h"
#include "backends/vulkan/hooks.h"

namespace {

// Models on one device must share its lock.
std::shared_ptr<vk_queue_handle> second_queue(vk_device& device, uint32_t family) {
    static std::map<const void*, std::weak_ptr<vk_queue_handle>>& by_device = *new std::decay_t<decltype(by_device)>;
    static std::mutex& mutex = *new std::mutex;
    const std::lock_guard lock(mutex);
    if (const auto known = by_device[device.get()].lock()) return known;
    const auto made = ggml_vk_create_queue(device, family, 1, {vk::PipelineStageFlagBits::eTransfer}, true);
    made->cmd_pool.destroy(device->device);
    by_device[device.get()] = made->handle;
    return made->handle;
}

}  // namespace

struct ggml_copy_queue {
public:
    explicit ggml_copy_queue(vk_device device) : device_(std::move(device)) {
        using Pool = vk::CommandPoolCreateFlagBits;
        const vk::SemaphoreTypeCreateInfo timeline{vk::SemaphoreType::eTimeline, 0};
        const uint32_t family = device_->transfer_queue->queue_family_index;
        pool_ = device_->device.createCommandPoolUnique({Pool::eTransient | Pool::eResetCommandBuffer, family});
        for (Lane& lane : lanes_) {
            lane.timeline = device_->device.createSemaphoreUnique(vk::SemaphoreCreateInfo{{}, &timeline});
            lane.queue = device_->transfer_queue->handle;
        }
        if (ggml_vk_can_copy_both_ways(device_->physical_device.getQueueFamilyProperties()[family]))
            lanes_[0].queue = second_queue(device_, family);
    }

    void* allocate(size_t bytes) {
        using Memory = vk::MemoryPropertyFlagBits;
        const auto visible = Memory::eHostVisible | Memory::eHostCoherent;
        const vk_buffer buffer = ggml_vk_create_buffer_check(device_, bytes, visible | Memory::eHostCached, visible);
        const std::lock_guard lock(mutex_);
        pinned_[static_cast<uint8_t*>(buffer->ptr)] = buffer;
        return buffer->ptr;
    }

    void release(void* memory) {
        const std::lock_guard lock(mutex_);
        pinned_.erase(static_cast<uint8_t*>(memory));
    }

    uint64_t submit(const ggml_copy* copies, size_t count, bool to_device) {
        using Access = vk::AccessFlagBits;
        const std::lock_guard lock(mutex_);
        Lane &lane = lanes_[to_device], &other = lanes_[!to_device];
        const vk::CommandBuffer commands = take_commands(lane);
        commands.begin({vk::CommandBufferUsageFlagBits::eOneTimeSubmit});
        const vk::MemoryBarrier in_order{Access::eTransferWrite, Access::eTransferRead | Access::eTransferWrite};
        commands.pipelineBarrier(vk::PipelineStageFlagBits::eTransfer, vk::PipelineStageFlagBits::eTransfer, {},
                                 {in_order}, {}, {});
        for (const ggml_copy* copy = copies; copy != copies + count; ++copy) {
            const auto& [start, host] = *std::prev(pinned_.upper_bound(static_cast<uint8_t*>(copy->host)));
            const vk::Buffer slots = ggml_vk_memory_of(copy->tensor)->buffer;
            const size_t in_host = static_cast<uint8_t*>(copy->host) - start;
            const size_t in_slots = vk_tensor_offset(copy->tensor) + copy->offset;
            to_device ? commands.copyBuffer(host->buffer, slots, {{in_host, in_slots, copy->bytes}})
                      : commands.copyBuffer(slots, host->buffer, {{in_slots, in_host, copy->bytes}});
        }
        if (!to_device) ggml_vk_show_copies_to_host(commands);
        commands.end();

        const auto address = [this](const ggml_tensor* tensor) { return address_of(tensor); };
        const Order::Queued queued = order_.add(copies, count, to_device, look(), address);
        const uint64_t number = ++lane.submitted;
        const uint32_t waits = queued.after_the_other;
        const vk::PipelineStageFlags stage = vk::PipelineStageFlagBits::eTransfer;
        const vk::TimelineSemaphoreSubmitInfo values{waits, &other.submitted, 1, &number};
        lane.queue->submit(vk::SubmitInfo{waits, &*other.timeline, &stage, 1, &commands, 1, &*lane.timeline, &values},
                           {});
        lane.in_use.emplace_back(number, commands);
        return last_ = queued.ticket;
    }

    bool wait(uint64_t ticket) {
        // A software device needs the core that spinning would take.
        const bool spin = device_->properties.deviceType != vk::PhysicalDeviceType::eCpu;
        const auto deadline = std::chrono::steady_clock::now() + std::chrono::milliseconds(spin);
        for (; !order_.is_done(ticket, seen()); std::this_thread::yield()) {
            uint64_t until[] = {count_done(lanes_[0]), count_done(lanes_[1])};
            const Order::Finished finished = {uint32_t(until[0]), uint32_t(until[1])};
            if (order_.is_done(ticket, finished) || std::chrono::steady_clock::now() < deadline) continue;
            for (const int lane : {0, 1}) until[lane] += order_.calls_left(ticket, lane, finished);
            const vk::Semaphore both[] = {*lanes_[0].timeline, *lanes_[1].timeline};
            if (device_->device.waitSemaphores({{}, 2, both, until}, UINT64_MAX) != vk::Result::eSuccess) return false;
        }
        return true;
    }

    bool drain() { return wait(last_); }

private:
    using Order = moe::CopyOrder;
    struct Lane {
        std::shared_ptr<vk_queue_handle> queue;
        vk::UniqueSemaphore timeline;
        std::deque<std::pair<uint64_t, vk::CommandBuffer>> in_use;
        uint64_t submitted = 0;
        std::atomic<uint64_t> done{0};  // at least
    };

    uint64_t count_done(Lane& lane) { return lane.done = device_->device.getSemaphoreCounterValue(*lane.timeline); }
    Order::Finished seen() const { return {uint32_t(lanes_[0].done), uint32_t(lanes_[1].done)}; }
    Order::Finished look() { return {uint32_t(count_done(lanes_[0])), uint32_t(count_done(lanes_[1]))}; }

    // A tensor's own is only its place in its buffer.
    uintptr_t address_of(const ggml_tensor* tensor) {
        const uintptr_t number = buffers_.try_emplace(tensor, buffers_.size()).first->second;
        return uintptr_t(1) << 62 | number << 40;
    }

    vk::CommandBuffer take_commands(Lane& lane) {
        if (lane.in_use.empty() || lane.in_use.front().first > lane.done)
            return device_->device.allocateCommandBuffers({*pool_, vk::CommandBufferLevel::ePrimary, 1})[0];
        const vk::CommandBuffer commands = lane.in_use.front().second;
        lane.in_use.pop_front();
        return commands;
    }

    vk_device device_;
    Lane lanes_[2];  // down and up
    vk::UniqueCommandPool pool_;
    std::mutex mutex_;
    Order order_;
    std::map<uint8_t*, vk_buffer> pinned_;
    std::map<const ggml_tensor*, uintptr_t> buffers_;
    uint64_t last_ = 0;
};

using moe::or_nothing;

const ggml_copy_calls ggml_vk_copy_calls = {
    [](const ggml_tensor* tensor) -> void* {
        auto* base = static_cast<uint8_t*>(ggml_vk_memory_of(tensor)->ptr);
        return base ? base + vk_tensor_offset(tensor) : nullptr;
    },
    [](const ggml_tensor* on) {
        return or_nothing([&] { return new ggml_copy_queue(ggml_vk_memory_of(on)->device); });
    },
    [](ggml_copy_queue* queue, size_t bytes) { return or_nothing([&] { return queue->allocate(bytes); }); },
    [](ggml_copy_queue* queue, void* memory) { queue->release(memory); },
    [](ggml_copy_queue* queue, const ggml_copy* copies, size_t count, bool to_device) {
        return or_nothing([&] { return queue->submit(copies, count, to_device); });
    },
    [](ggml_copy_queue* queue, uint64_t ticket) { return or_nothing([&] { return queue->wait(ticket); }); },
    [](ggml_copy_queue* queue) {
        or_nothing([&] { return queue->drain(); });
        delete queue;
    },
    nullptr,
    nullptr,
    nullptr,
};
