/*
 * Prints the CPUs of the affinity, and what the quotas leave of 64. Linked with --wrap, it finds
 * the files of /proc/self in the working folder, and a kernel that is built for 4096 CPUs.
 */
#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "runtime/cpus.h"

// NOLINTBEGIN(bugprone-reserved-identifier): the linker chooses these names
FILE *__real_fopen(const char *path, const char *mode);
FILE *__wrap_fopen(const char *path, const char *mode);
int __real_sched_getaffinity(pid_t process, size_t bytes, cpu_set_t *set);
int __wrap_sched_getaffinity(pid_t process, size_t bytes, cpu_set_t *set);

FILE *__wrap_fopen(const char *path, const char *mode) {
    return __real_fopen(strncmp(path, "/proc/", strlen("/proc/")) ? path : basename(path), mode);
}

int __wrap_sched_getaffinity(pid_t process, size_t bytes, cpu_set_t *set) {
    errno = EINVAL;
    return bytes < 4096 / 8 ? -1 : __real_sched_getaffinity(process, bytes, set);
}
// NOLINTEND(bugprone-reserved-identifier)

int main(void) {
    MlrtCpuSet cpus = mlrt_affinity();
    printf("%d %d\n", mlrt_count_cpus(&cpus), mlrt_within_quota(64));
    return 0;
}
