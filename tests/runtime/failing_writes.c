/*
 * Preloaded into a binary, this fills its disk: of the calls that put a file there, the one whose
 * number is in FAIL_WRITE fails. With NO_UNNAMED_FILES set, O_TMPFILE fails as it does on NFS.
 * With HURRY set, ten seconds pass at each look at the clock.
 */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&(name)))dlsym(RTLD_NEXT, #name))

static bool fails(void) {
    static long calls;
    const char *chosen = getenv("FAIL_WRITE");
    if (!chosen || ++calls != strtol(chosen, NULL, 10))
        return false;
    fputs("failing a write\n", stderr);
    errno = ENOSPC;
    return true;
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
int openat(int folder, const char *path, int flags, ...) {
    va_list arguments;
    va_start(arguments, flags);
    mode_t mode = flags & O_WRONLY ? va_arg(arguments, mode_t) : 0;
    va_end(arguments);
    if ((flags & O_TMPFILE) == O_TMPFILE && getenv("NO_UNNAMED_FILES")) {
        errno = EOPNOTSUPP;
        return -1;
    }
    return flags & O_WRONLY && fails() ? -1 : REAL(openat)(folder, path, flags, mode);
}

/* It also writes only a part, as a system may. */
ssize_t pwrite(int descriptor, const void *data, size_t bytes, off_t offset) {
    return fails() ? -1 : REAL(pwrite)(descriptor, data, bytes > 512 ? 512 : bytes, offset);
}

int fsync(int descriptor) {
    return fails() ? -1 : REAL(fsync)(descriptor);
}

int fdatasync(int descriptor) {
    return fails() ? -1 : REAL(fdatasync)(descriptor);
}

int linkat(int old_folder, const char *old_path, int folder, const char *path, int flags) {
    return fails() ? -1 : REAL(linkat)(old_folder, old_path, folder, path, flags);
}

int renameat(int old_folder, const char *old_path, int folder, const char *path) {
    return fails() ? -1 : REAL(renameat)(old_folder, old_path, folder, path);
}

int clock_gettime(clockid_t clock, struct timespec *time) {
    static _Atomic time_t skipped;
    int status = REAL(clock_gettime)(clock, time);
    if (getenv("HURRY"))
        time->tv_sec += skipped += 10;
    return status;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
