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

bool mlrt_follow_links(const char *path, char target[PATH_MAX]) {
    char link[PATH_MAX];
    int length = snprintf(target, PATH_MAX, "%s", path);
    for (int hops = 0; length < PATH_MAX && hops < MAXSYMLINKS; hops++) {
        ssize_t bytes = readlink(target, link, sizeof link - 1);
        if (bytes < 0)
            return true;
        link[bytes] = '\0';
        const char *slash = *link == '/' ? NULL : strrchr(target, '/');
        int kept = slash ? (int)(slash + 1 - target) : 0;
        length = kept + snprintf(target + kept, PATH_MAX - kept, "%s", link);
    }
    errno = length < PATH_MAX ? ELOOP : ENAMETOOLONG;
    return false;
}

static bool open_folder(MlrtOutputFile *file) {
    char target[PATH_MAX];
    if (!mlrt_follow_links(file->path, target))
        return fail_because(file, errno);
    const char *slash = strrchr(target, '/'), *name = slash ? slash + 1 : target;
    if (!*name)
        return fail_because(file, slash ? EISDIR : ENOENT);
    if (snprintf(file->name, sizeof file->name, "%s", name) >= (int)sizeof file->name)
        return fail_because(file, ENAMETOOLONG);
    file->folder = open(dirname(target), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    return file->folder >= 0 || fail_because(file, errno);
}

/* A file that may be written cannot always be replaced, which would show only at the end. */
static bool check_replaceable(MlrtOutputFile *file, const struct stat *old) {
    struct statx place;
    struct stat folder;
    if (!statx(file->folder, file->name, 0, 0, &place) &&
        place.stx_attributes & STATX_ATTR_MOUNT_ROOT)
        return mlrt_fail(file->error,
                         "cannot replace %s: it is a mount point\nhelp: mount its folder instead",
                         file->path);
    uid_t user = geteuid();
    if (!fstat(file->folder, &folder) && folder.st_mode & S_ISVTX && user != 0 &&
        user != old->st_uid && user != folder.st_uid)
        return mlrt_fail(file->error, "cannot replace %s: it belongs to another user", file->path);
    return true;
}

/* Some file systems have no owners or permissions. Under another group, the group gets no more than
 * others. */
static void copy_access(int descriptor, const struct stat *old) {
    mode_t mode = old->st_mode & 0777;
    if (fchown(descriptor, old->st_uid, old->st_gid) && fchown(descriptor, -1, old->st_gid))
        mode &= ~S_IRWXG | (mode & S_IRWXO) << 3;
    fchmod(descriptor, mode);
}

static void name_temporary(MlrtOutputFile *file) {
    uint64_t unique = mlrt_hash((uint64_t)(mlrt_now() * 1e9), (uint64_t)syscall(SYS_gettid));
    snprintf(file->temporary, sizeof file->temporary, ".%.200s.%016llx", file->name,
             (unsigned long long)unique);
}

/* A file with no name vanishes if the process is killed. Not every file system has them. */
static bool open_temporary(MlrtOutputFile *file) {
    if (!access("/proc/self/fd", X_OK))
        file->descriptor = openat(file->folder, ".", O_TMPFILE | O_RDWR | O_CLOEXEC, 0666);
    if (file->descriptor >= 0)
        return true;
    name_temporary(file);
    file->descriptor =
        openat(file->folder, file->temporary, O_CREAT | O_EXCL | O_RDWR | O_CLOEXEC, 0666);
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
    if (!open_folder(file) || !check_replaceable(file, &old) || !open_temporary(file))
        return false;
    copy_access(file->descriptor, &old);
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

bool mlrt_output_copy(MlrtOutputFile *file, int64_t offset, const MlrtOutputFile *from,
                      int64_t bytes) {
    char block[64 * MLRT_KIB];
    for (int64_t done = 0; !from->is_device && done < bytes && !file->error->failed;) {
        ssize_t count = pread(from->descriptor, block, sizeof block, done);
        if (count > 0)
            done += mlrt_output_write(file, offset + done, block, count) ? count : 0;
        else if (count == 0 || errno != EINTR)
            fail_because(file, count ? errno : EIO);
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

bool mlrt_output_reserve(MlrtOutputFile *file, int64_t bytes) {
    if (file->error->failed || file->is_device || bytes == 0)
        return !file->error->failed;
    /* Asking for more than is free would fill the disk for a moment, for everyone. */
    struct statvfs disk;
    if (!fstatvfs(file->descriptor, &disk) && disk.f_blocks > 0) {
        int64_t room = (int64_t)((geteuid() ? disk.f_bavail : disk.f_bfree) * disk.f_frsize);
        if (room < bytes)
            return mlrt_fail(file->error, "cannot write %s: it needs %s, and the disk has %s free",
                             file->path, mlrt_bytes_phrase(bytes).text,
                             mlrt_bytes_phrase(room).text);
    }
    int code = posix_fallocate(file->descriptor, 0, bytes);
    return (code != ENOSPC && code != EDQUOT && code != EFBIG) ||
           mlrt_fail(file->error, "cannot write %s, which needs %s: %s", file->path,
                     mlrt_bytes_phrase(bytes).text, strerror(code));
}

bool mlrt_output_check(const char *path, int64_t bytes, MlrtError *error) {
    MlrtOutputFile file;
    if (mlrt_output_open(&file, path, error))
        mlrt_output_reserve(&file, bytes);
    mlrt_output_drop(&file);
    return !error->failed;
}

static bool is_same_inode(const char *a, const char *b) {
    struct stat first, second;
    return !stat(a, &first) && !stat(b, &second) && first.st_dev == second.st_dev &&
           first.st_ino == second.st_ino && !S_ISCHR(first.st_mode);
}

bool mlrt_is_same_file(const char *a, const char *b) {
    if (!access(a, F_OK) || !access(b, F_OK))
        return is_same_inode(a, b);
    const char *a_slash = strrchr(a, '/'), *b_slash = strrchr(b, '/');
    char a_copy[PATH_MAX], b_copy[PATH_MAX];
    snprintf(a_copy, sizeof a_copy, "%s", a);
    snprintf(b_copy, sizeof b_copy, "%s", b);
    return !strcmp(a_slash ? a_slash + 1 : a, b_slash ? b_slash + 1 : b) &&
           is_same_inode(dirname(a_copy), dirname(b_copy));
}
