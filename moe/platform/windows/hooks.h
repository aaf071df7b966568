// What upstream's own code for Windows calls. ggml.c sees this too.
#pragma once

#include <stdio.h>

#ifdef __cplusplus
#include <functional>

namespace moe {

// Runs on a thread of its own at each Ctrl-C or Ctrl-Break. When the console closes it runs unless it has before, and
// the process then has the five seconds that Windows allows to end by itself.
void call_on_console_stop(std::function<void()> interrupt);

}  // namespace moe

extern "C"
#endif
    // As _wfopen(), for a path of any length in UTF-8, and for a file that is to be deleted once it is closed.
    FILE* moe_open_stream(const char* path, const char* mode);
