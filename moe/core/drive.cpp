#include "core/drive.h"

#include <pthread.h>
#include <sched.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

namespace moe {

DriveFactory real_drive(Engine engine, Log log) {
    return [=](int depth, Completion completion) {
        if (engine == Engine::Threads) return open_thread_drive(depth, completion);
        try {
            return open_uring_drive(depth, completion);
        } catch (const Error& error) {
            log(std::string(error.what()) + "; reading with threads instead");
            return open_thread_drive(depth, completion);
        }
    };
}

void prefer_quick_wakeups() {
    pthread_setname_np(pthread_self(), "moe-read");
    // Since Linux 6.12 a thread with a shorter time slice preempts on waking. Older kernels ignore it.
    struct {
        uint32_t size, policy;
        uint64_t flags;
        int32_t nice;
        uint32_t priority;
        uint64_t slice_ns, deadline, period;
    } attributes = {sizeof attributes, SCHED_OTHER, 0, getpriority(PRIO_PROCESS, 0), 0, 100'000, 0, 0};
    if (sched_getscheduler(0) == SCHED_OTHER) syscall(SYS_sched_setattr, 0, &attributes, 0);
}

}  // namespace moe
