// Preloaded into a server under test. Forbids io_uring, as a container does, so that experts are read with
// pread; then gives reads the fault that the file FAULT_FILE names at that moment, as "NAME READS [PATH]".
// READS is direct, buffered or any. A stalled read adds a + to the file FAULT_LOG, and a - as it goes on.
// PATH is a file or a folder. The faults "full", "slow-write" and "stall-write" meet writes instead, and "emfile"
// meets opening; those need a PATH.
// The file FAULT_MEMINFO stands in for /proc/meminfo.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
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

static int is_file(int file, const char* path) {
    struct stat opened, named;
    return fstat(file, &opened) == 0 && stat(path, &named) == 0 && opened.st_dev == named.st_dev &&
           opened.st_ino == named.st_ino;
}

static int is_under(int file, const char* folder) {
    char link[32], path[1024] = {0};
    snprintf(link, sizeof link, "/proc/self/fd/%d", file);
    const size_t length = strlen(folder);
    return readlink(link, path, sizeof path - 1) > 0 && strncmp(path, folder, length) == 0 && path[length] == '/';
}

// With `opening`, that path is the file.
static int meets(const char* name, int file, int flags, const char* opening) {
    char text[1024] = {0}, fault[16], reads[16], path[1024] = "";
    const int source = syscall(SYS_openat, AT_FDCWD, getenv("FAULT_FILE"), O_RDONLY);
    if (source < 0) return 0;
    const int whole =
        read(source, text, sizeof text - 1) > 0 && sscanf(text, "%15s %15s %[^\n]", fault, reads, path) > 1;
    close(source);
    return whole && strcmp(fault, name) == 0 &&
           (opening ? !strncmp(opening, path, strlen(path)) : !*path || is_file(file, path) || is_under(file, path)) &&
           (strcmp(reads, "any") == 0 || strcmp(reads, flags & O_DIRECT ? "direct" : "buffered") == 0);
}

static int fault_is(const char* name, int file, int flags) {
    return meets(name, file, flags, NULL);
}

static void mark(char sign) {
    const int log = syscall(SYS_openat, AT_FDCWD, getenv("FAULT_LOG"), O_WRONLY | O_APPEND);
    if (log < 0 || syscall(SYS_write, log, &sign, 1) != 1) abort();
    close(log);
}

static int fail(int error) {
    errno = error;
    return -1;
}

static void stall(const char* name, int file, int flags) {
    if (!fault_is(name, file, flags)) return;
    mark('+');
    for (int tenths = 0; tenths < 150 && fault_is(name, file, flags); ++tenths) usleep(100000);
    mark('-');
}

int open(const char* path, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    const int mode = va_arg(rest, int);
    va_end(rest);
    if (meets("emfile", -1, flags, path)) return fail(EMFILE);
    return fault_is("refuse-open", -1, flags) ? fail(EINVAL) : syscall(SYS_openat, AT_FDCWD, path, flags, mode);
}

ssize_t pread(int file, void* into, size_t size, off_t offset) {
    static atomic_uint reads;
    const int flags = fcntl(file, F_GETFL);
    if (fault_is("refuse-read", file, flags)) return fail(EINVAL);
    if (fault_is("eio", file, flags)) return fail(EIO);
    if (fault_is("slow", file, flags)) usleep(200000);
    if (fault_is("flaky", file, flags)) {
        const unsigned turn = reads++ % 3;
        if (turn == 0) return fail(EINTR);
        if (turn == 1 && size > 4096) size = size / 8192 * 4096;
    }
    stall("stall", file, flags);
    return syscall(SYS_pread64, file, into, size, offset);
}

static int has_room(int file) {
    const int before = errno, flags = fcntl(file, F_GETFL);
    stall("stall-write", file, flags);
    if (fault_is("slow-write", file, flags)) usleep(1000000);
    const int full = fault_is("full", file, flags);
    errno = full ? ENOSPC : before;  // signal handlers write too
    return !full;
}

ssize_t write(int file, const void* from, size_t size) {
    return has_room(file) ? syscall(SYS_write, file, from, size) : -1;
}

ssize_t pwrite(int file, const void* from, size_t size, off_t offset) {
    return has_room(file) ? syscall(SYS_pwrite64, file, from, size, offset) : -1;
}

ssize_t writev(int file, const struct iovec* pieces, int count) {
    return has_room(file) ? syscall(SYS_writev, file, pieces, count) : -1;
}

FILE* fopen64(const char* path, const char* mode) {
    FILE* (*const real)(const char*, const char*) = dlsym(RTLD_NEXT, "fopen64");
    if (meets("emfile", -1, 0, path)) return fail(EMFILE), NULL;
    const char* stand_in = getenv("FAULT_MEMINFO");
    return real(stand_in && !strcmp(path, "/proc/meminfo") ? stand_in : path, mode);
}

// Which libstdc++ calls from version 14.
FILE* fopen(const char* path, const char* mode) {
    return fopen64(path, mode);
}
