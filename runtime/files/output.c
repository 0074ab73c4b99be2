#include "runtime/files/output.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/syscall.h>
#include <unistd.h>

static bool fail_because(MlrtOutputFile *file, int code) {
    return mlrt_fail(file->error, "cannot write %s: %s", file->path, strerror(code));
}

static bool open_folder(MlrtOutputFile *file) {
    char target[PATH_MAX];
    if (!realpath(file->path, target) &&
        snprintf(target, sizeof target, "%s", file->path) >= (int)sizeof target)
        return fail_because(file, ENAMETOOLONG);
    const char *slash = strrchr(target, '/'), *name = slash ? slash + 1 : target;
    if (!*name)
        return fail_because(file, slash ? EISDIR : ENOENT);
    if (snprintf(file->name, sizeof file->name, "%s", name) >= (int)sizeof file->name)
        return fail_because(file, ENAMETOOLONG);
    file->folder = open(dirname(target), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    return file->folder >= 0 || fail_because(file, errno);
}

static void name_temporary(MlrtOutputFile *file) {
    uint64_t unique = mlrt_hash((uint64_t)(mlrt_now() * 1e9), (uint64_t)syscall(SYS_gettid));
    snprintf(file->temporary, sizeof file->temporary, ".%.200s.%016llx", file->name,
             (unsigned long long)unique);
}

/* A file with no name vanishes if the process is killed. Not every file system has them. */
static bool open_temporary(MlrtOutputFile *file) {
    if (!access("/proc/self/fd", X_OK))
        file->descriptor = openat(file->folder, ".", O_TMPFILE | O_WRONLY | O_CLOEXEC, 0666);
    if (file->descriptor >= 0)
        return true;
    name_temporary(file);
    file->descriptor =
        openat(file->folder, file->temporary, O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, 0666);
    return file->descriptor >= 0 || fail_because(file, errno);
}

bool mlrt_output_open(MlrtOutputFile *file, const char *path, MlrtError *error) {
    *file = (MlrtOutputFile){.path = path, .error = error, .folder = -1, .descriptor = -1};
    struct stat old;
    if (stat(path, &old))
        return open_folder(file) && open_temporary(file);
    if (S_ISCHR(old.st_mode)) {
        file->is_device = true;
        file->descriptor = open(path, O_WRONLY | O_CLOEXEC | O_NOCTTY);
        return (file->descriptor >= 0 && lseek(file->descriptor, 0, SEEK_SET) == 0) ||
               fail_because(file, errno);
    }
    if (!S_ISREG(old.st_mode))
        return mlrt_fail(error, "cannot write %s: it is %s, not a file", path,
                         S_ISDIR(old.st_mode) ? "a folder" : "a pipe or a device");
    if (access(path, W_OK))
        return fail_because(file, errno);
    if (!open_folder(file) || !open_temporary(file))
        return false;
    fchmod(file->descriptor, old.st_mode & 0777); /* some file systems have no permissions */
    return true;
}

bool mlrt_output_write(MlrtOutputFile *file, int64_t offset, const void *data, int64_t bytes) {
    for (int64_t done = 0; done < bytes && !file->error->failed;) {
        ssize_t count =
            pwrite(file->descriptor, (const char *)data + done, bytes - done, offset + done);
        if (count > 0)
            done += count;
        else if (count == 0 || errno != EINTR)
            fail_because(file, count ? errno : ENOSPC);
    }
    return !file->error->failed;
}

static bool replace_target(MlrtOutputFile *file) {
    if (fsync(file->descriptor))
        return false;
    if (!*file->temporary) {
        name_temporary(file);
        if (linkat(AT_FDCWD, mlrt_phrase("/proc/self/fd/%d", file->descriptor).text, file->folder,
                   file->temporary, AT_SYMLINK_FOLLOW))
            return false;
    }
    if (renameat(file->folder, file->temporary, file->folder, file->name))
        return false;
    *file->temporary = '\0';
    fsync(file->folder); /* if this fails, a power cut brings back the old file, still whole */
    return true;
}

void mlrt_output_drop(MlrtOutputFile *file) {
    if (*file->temporary)
        unlinkat(file->folder, file->temporary, 0);
    if (file->descriptor >= 0)
        close(file->descriptor);
    if (file->folder >= 0)
        close(file->folder);
}

bool mlrt_output_close(MlrtOutputFile *file) {
    if (!file->error->failed && !file->is_device && !replace_target(file))
        fail_because(file, errno);
    mlrt_output_drop(file);
    return !file->error->failed;
}

bool mlrt_output_check(const char *path, int64_t bytes, MlrtError *error) {
    MlrtOutputFile file;
    struct statvfs disk;
    if (mlrt_output_open(&file, path, error) && !file.is_device &&
        !fstatvfs(file.descriptor, &disk) && disk.f_blocks > 0) {
        int64_t room = (int64_t)((geteuid() ? disk.f_bavail : disk.f_bfree) * disk.f_frsize);
        if (room < bytes)
            mlrt_fail(error, "cannot write %s: it needs %s, and the disk has %s free", path,
                      mlrt_bytes_phrase(bytes).text, mlrt_bytes_phrase(room).text);
    }
    mlrt_output_drop(&file);
    return !error->failed;
}
