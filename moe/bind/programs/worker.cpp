// pymoe-worker MODEL HOST:PORT DEVICE THREADS. `pymoe worker` checks its arguments and becomes this.
#include <cstdio>

#include "bind/llama/calls.h"

int main(int count, char** arguments) {
    if (count == 5) return moe::run_worker(arguments[1], arguments[2], arguments[3], atoi(arguments[4]));
    fputs("use pymoe worker\n", stderr);
    return 2;
}
