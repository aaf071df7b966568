// Preloaded into a server under test. Forbids io_uring, as a container does, so that experts are read with
// pread; then gives those reads the fault that the file FAULT_FILE names at that moment.
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

__attribute__((constructor)) static void forbid_io_uring(void) {
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_io_uring_setup, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    const struct sock_fprog program = {4, rules};
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) || prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program)) abort();
}

static int fault_is(const char* name) {
    char text[32] = {0};
    const int file = syscall(SYS_openat, AT_FDCWD, getenv("FAULT_FILE"), O_RDONLY);
    if (file < 0) return 0;
    const int same = read(file, text, sizeof text - 1) > 0 && strcmp(text, name) == 0;
    close(file);
    return same;
}

static int fail(int error) {
    errno = error;
    return -1;
}

int open(const char* path, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    const int mode = va_arg(rest, int);
    va_end(rest);
    return (flags & O_DIRECT) && fault_is("refuse-open") ? fail(EINVAL)
                                                         : syscall(SYS_openat, AT_FDCWD, path, flags, mode);
}

ssize_t pread(int file, void* into, size_t size, off_t offset) {
    static atomic_uint reads;
    if (fcntl(file, F_GETFL) & O_DIRECT) {
        const unsigned turn = reads++;
        if (fault_is("refuse-read")) return fail(EINVAL);
        if (fault_is("eio")) return fail(EIO);
        if (fault_is("flaky") && turn % 3 == 0) return fail(EINTR);
        if (fault_is("flaky") && turn % 3 == 1 && size > 4096) size = size / 8192 * 4096;
        for (int tenths = 0; tenths < 150 && fault_is("stall"); ++tenths) usleep(100000);
    }
    return syscall(SYS_pread64, file, into, size, offset);
}
