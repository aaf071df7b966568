#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <thread>

#include "platform/system.h"

namespace moe {

Variables process_variables() {
    return [](const std::string& name) -> const char* { return getenv(name.c_str()); };
}

uint64_t process_id() {
    return getpid();
}

void call_in_forked_child(void (*action)()) {
    pthread_atfork(nullptr, nullptr, action);
}

void call_on_stop(std::function<void()> last_words) {
    sigset_t stopping;
    sigemptyset(&stopping);
    for (const int number : {SIGINT, SIGTERM, SIGHUP}) sigaddset(&stopping, number);
    pthread_sigmask(SIG_BLOCK, &stopping, nullptr);
    std::thread([stopping, last_words = std::move(last_words)] {
        int number;
        sigwait(&stopping, &number);
        last_words();
        _exit(0);
    }).detach();
}

void become_background_thread(const char* name) {
    pthread_setname_np(pthread_self(), name);
    prctl(PR_SET_TIMERSLACK, 1);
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
