#include <pthread.h>
#include <signal.h>
#include <unistd.h>

#include <thread>

#include "platform/platform.h"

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

}  // namespace moe
