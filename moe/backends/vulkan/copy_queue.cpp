// include/copy_queue.h on Vulkan's transfer queue. Compiled into the Vulkan backend.
#include <deque>
#include <map>
#include <thread>

#include "backends/or_nothing.h"
#include "backends/vulkan/hooks.h"

struct ggml_copy_queue {
public:
    explicit ggml_copy_queue(vk_device device) : device_(std::move(device)) {
        using Pool = vk::CommandPoolCreateFlagBits;
        const vk::SemaphoreTypeCreateInfo timeline{vk::SemaphoreType::eTimeline, 0};
        timeline_ = device_->device.createSemaphoreUnique(vk::SemaphoreCreateInfo{{}, &timeline});
        pool_ = device_->device.createCommandPoolUnique(
            {Pool::eTransient | Pool::eResetCommandBuffer, device_->transfer_queue->queue_family_index});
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
        const vk::CommandBuffer commands = take_commands();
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

        const uint64_t ticket = submitted_ + 1;
        const vk::TimelineSemaphoreSubmitInfo values{0, nullptr, 1, &ticket};
        const vk::SubmitInfo submission{0, nullptr, nullptr, 1, &commands, 1, &*timeline_, &values};
        device_->transfer_queue->handle->submit(submission, {});
        in_use_.emplace_back(ticket, commands);
        return submitted_ = ticket;
    }

    bool wait(uint64_t ticket) {
        // A software device needs the core that spinning would take.
        const bool spin = device_->properties.deviceType != vk::PhysicalDeviceType::eCpu;
        const auto deadline = std::chrono::steady_clock::now() + std::chrono::milliseconds(spin);
        for (; !is_done(ticket); std::this_thread::yield()) {
            if (std::chrono::steady_clock::now() < deadline) continue;
            return device_->device.waitSemaphores({{}, 1, &*timeline_, &ticket}, UINT64_MAX) == vk::Result::eSuccess;
        }
        return true;
    }

    bool drain() { return wait(submitted_); }

private:
    bool is_done(uint64_t ticket) {
        return ticket <= done_ || ticket <= (done_ = device_->device.getSemaphoreCounterValue(*timeline_));
    }

    vk::CommandBuffer take_commands() {
        if (in_use_.empty() || !is_done(in_use_.front().first))
            return device_->device.allocateCommandBuffers({*pool_, vk::CommandBufferLevel::ePrimary, 1})[0];
        const vk::CommandBuffer commands = in_use_.front().second;
        in_use_.pop_front();
        return commands;
    }

    vk_device device_;
    vk::UniqueSemaphore timeline_;
    vk::UniqueCommandPool pool_;
    std::mutex mutex_;
    std::map<uint8_t*, vk_buffer> pinned_;
    std::deque<std::pair<uint64_t, vk::CommandBuffer>> in_use_;
    uint64_t submitted_ = 0;
    std::atomic<uint64_t> done_{0};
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
