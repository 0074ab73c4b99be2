#include "runtime/files/claims.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "runtime/files/output.h"

/* The last holder removes the file, perhaps between another's `open` and its `flock`. */
static bool is_still_there(const MlrtLock *lock) {
    struct stat held, named;
    return fstat(lock->descriptor, &held) ||
           (!stat(lock->path, &named) && held.st_ino == named.st_ino);
}

bool mlrt_lock_output(MlrtLock *lock, MlrtArena *arena, const char *path) {
    char target[PATH_MAX];
    struct stat status;
    *lock = (MlrtLock){0};
    if ((!stat(path, &status) && !S_ISREG(status.st_mode)) || !mlrt_follow_links(path, target))
        return true;
    const char *slash = strrchr(target, '/'), *name = slash ? slash + 1 : target;
    MlrtLock taken = {
        .path = mlrt_arena_printf(arena, "%.*s.%.240s.lock", (int)(name - target), target, name)};
    while (taken.path) {
        taken.descriptor = open(taken.path, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0666);
        if (taken.descriptor < 0)
            break;
        bool is_busy = flock(taken.descriptor, LOCK_EX | LOCK_NB) && errno == EWOULDBLOCK;
        if (!is_busy && is_still_there(&taken)) {
            *lock = taken;
            break;
        }
        close(taken.descriptor);
        if (is_busy)
            return mlrt_fail(arena->error,
                             "another run is writing %s\nhelp: stop it first, or give this run "
                             "files of its own",
                             path);
    }
    return !arena->error->failed;
}

void mlrt_unlock_output(MlrtLock *lock) {
    if (!lock->path)
        return;
    unlink(lock->path);
    close(lock->descriptor);
    lock->path = NULL;
}

const char *mlrt_set_aside(MlrtArena *arena, const char *path) {
    char target[PATH_MAX];
    struct stat status;
    if (stat(path, &status) || !S_ISREG(status.st_mode) || status.st_size == 0 ||
        !mlrt_follow_links(path, target))
        return NULL;
    const char *old = mlrt_arena_printf(arena, "%s.old", target);
    for (int number = 2; old && !lstat(old, &status); number++)
        old = mlrt_arena_printf(arena, "%s.old%d", target, number);
    if (!old || !rename(target, old))
        return old;
    mlrt_fail(arena->error, "cannot keep the earlier %s as %s: %s", path, old, strerror(errno));
    return NULL;
}
