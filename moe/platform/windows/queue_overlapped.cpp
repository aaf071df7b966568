// Overlapped reads that report to a completion port. Whoever wants a read submits it, so a miss waits for no thread to
// wake. Reads through the cache would keep their submitter waiting, so those go to threads.
#include <map>
#include <thread>

#include "platform/windows/system.h"

namespace moe {
namespace {

class OverlappedQueue final : public ReadQueue {
public:
    OverlappedQueue(const Options& options, Completion completion)
        : options_(options),
          completion_(std::move(completion)),
          port_(own(CreateIoCompletionPort(INVALID_HANDLE_VALUE, nullptr, 0, options.completers))) {
        if (!port_) fail_to("make", "a completion port");
        for (int i = 0; i < options.completers; ++i) reapers_.emplace_back([this] { reap(); });
    }

    ~OverlappedQueue() override {
        for (size_t i = 0; i < reapers_.size(); ++i) PostQueuedCompletionStatus(port_.get(), 0, 0, nullptr);
        for (std::thread& reaper : reapers_) reaper.join();
    }

    void submit(Request* const* requests, size_t count) override {
        for (Request* const* each = requests; each != requests + count; ++each) {
            if (const HANDLE file = (*each)->direct ? handle_of(*(*each)->file) : nullptr) {
                start(file, **each);
                continue;
            }
            if (!threads_) threads_ = open_thread_queue(options_.depth, completion_);
            threads_->submit(each, 1);
        }
    }

    const char* engine() const override { return "overlapped"; }

private:
    struct Operation : OVERLAPPED {
        Request* request;
    };

    HANDLE handle_of(const File& file) {
        const auto [entry, is_new] = handles_.try_emplace(&file);
        Handle& handle = entry->second;
        if (!is_new) return handle.get();
        handle = static_cast<const WindowsFile&>(file).open_overlapped();
        if (handle && !CreateIoCompletionPort(handle.get(), port_.get(), 0, 0)) handle.reset();
        if (!handle) options_.log(file.path() + " takes no overlapped reads; reading it with threads instead");
        return handle.get();
    }

    // Windows reports even a read that is done at once, but not one that it refuses. That goes with its error as its
    // key.
    void start(HANDLE file, Request& request) {
        Operation* const operation = new Operation{at_offset(request.offset), &request};
        DWORD error = ERROR_INVALID_PARAMETER;
        if (is_aligned(request))
            error = ReadFile(file, request.into, request.bytes, nullptr, operation) ? 0 : GetLastError();
        if (error == 0 || error == ERROR_IO_PENDING) return;
        while (!PostQueuedCompletionStatus(port_.get(), 0, error, operation))
            Sleep(1);  // the kernel is short of memory
    }

    void reap() {
        become_background_thread("moe-read");
        for (;;) {
            DWORD bytes = 0;
            ULONG_PTR refusal = 0;
            OVERLAPPED* done = nullptr;
            const bool worked = GetQueuedCompletionStatus(port_.get(), &bytes, &refusal, &done, INFINITE);
            const DWORD error = worked ? DWORD(refusal) : GetLastError();
            if (!done) return;
            const std::unique_ptr<Operation> operation(static_cast<Operation*>(done));
            completion_(*operation->request, result_of_read(error, bytes));
        }
    }

    const Options options_;
    const Completion completion_;
    const Handle port_;
    std::map<const File*, Handle> handles_;
    std::vector<std::thread> reapers_;
    std::unique_ptr<ReadQueue> threads_;
};

}  // namespace

std::unique_ptr<ReadQueue> open_overlapped_queue(const ReadQueue::Options& options, ReadQueue::Completion completion) {
    return std::make_unique<OverlappedQueue>(options, std::move(completion));
}

}  // namespace moe
