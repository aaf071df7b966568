#include <atomic>
#include <set>

#include "platform/windows/hooks.h"
#include "platform/windows/system.h"

namespace moe {

// getenv() would answer in the program's code page, which in Python is not UTF-8.
Variables process_variables() {
    return [texts = std::make_shared<std::set<std::string>>()](const std::string& name) -> const char* {
        const std::wstring wanted = to_utf16(name);
        std::wstring value(GetEnvironmentVariableW(wanted.c_str(), nullptr, 0), 0);
        if (value.empty()) return nullptr;
        value.resize(GetEnvironmentVariableW(wanted.c_str(), value.data(), DWORD(value.size())));
        return texts->insert(to_utf8(value)).first->c_str();
    };
}

uint64_t process_id() {
    return GetCurrentProcessId();
}

void call_in_forked_child(void (*)()) {}

void call_on_console_stop(std::function<void()> interrupt) {
    static const std::function<void()>* action;
    static std::atomic<bool> interrupted{false};
    action = new std::function<void()>(std::move(interrupt));
    const PHANDLER_ROUTINE handler = [](DWORD event) -> BOOL {
        const bool is_key = event == CTRL_C_EVENT || event == CTRL_BREAK_EVENT;
        if (!interrupted.exchange(true) || is_key) (*action)();
        if (!is_key) Sleep(INFINITE);  // Windows ends the process as soon as this returns
        return true;
    };
    SetConsoleCtrlHandler(handler, true);
}

void call_on_stop(std::function<void()> last_words) {
    call_on_console_stop([last_words = std::move(last_words)] {
        last_words();
        TerminateProcess(GetCurrentProcess(), 0);
    });
}

void become_background_thread(const char* name) {
    SetThreadDescription(GetCurrentThread(), to_utf16(name).c_str());
    SetThreadPriority(GetCurrentThread(), THREAD_PRIORITY_ABOVE_NORMAL);
    // Or else it is slowed whenever the server's window is not in front.
    THREAD_POWER_THROTTLING_STATE never = {THREAD_POWER_THROTTLING_CURRENT_VERSION,
                                           THREAD_POWER_THROTTLING_EXECUTION_SPEED, 0};
    SetThreadInformation(GetCurrentThread(), ThreadPowerThrottling, &never, sizeof never);
}

}  // namespace moe
