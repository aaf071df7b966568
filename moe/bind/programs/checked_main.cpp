// main() for those of upstream's programs that report a failed batch and still exit with 0.
#include "bind/llama/calls.h"

int UPSTREAM_MAIN(int count, char** arguments);

int main(int count, char** arguments) {
    const int status = UPSTREAM_MAIN(count, arguments);
    return status == 0 && moe::any_batch_failed() ? 1 : status;
}
