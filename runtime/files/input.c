#include "runtime/files/input.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

static bool map_open_file(MlrtArena *arena, int descriptor, MlrtFile *file) {
    struct stat status;
    if (descriptor < 0 || fstat(descriptor, &status))
        return mlrt_fail(arena->error, "cannot read %s: %s", file->path, strerror(errno));
    if (!S_ISREG(status.st_mode))
        return mlrt_fail(arena->error, "cannot read %s: it is %s, not a file", file->path,
                         S_ISDIR(status.st_mode) ? "a folder" : "a pipe or a device");
    if (status.st_size == 0)
        return true;
    void *data = mmap(NULL, status.st_size, PROT_READ, MAP_PRIVATE, descriptor, 0);
    if (data == MAP_FAILED)
        return mlrt_fail(arena->error, "cannot map %s: %s", file->path, strerror(errno));
    file->data = data;
    file->bytes = status.st_size;
    return mlrt_arena_adopt(arena, data, status.st_size);
}

bool mlrt_map_file(MlrtArena *arena, const char *path, MlrtFile *file) {
    *file = (MlrtFile){.path = path, .data = ""};
    int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    bool is_mapped = map_open_file(arena, descriptor, file);
    if (descriptor >= 0)
        close(descriptor);
    return is_mapped;
}

/*
 * MADV_DONTNEED would zero anonymous memory. MADV_WIPEONFORK tells the two kinds apart: it fails on
 * a file's pages, and on the others it succeeds, and is undone at once.
 */
void mlrt_release_mapped(const char *data, int64_t bytes) {
    int64_t page = sysconf(_SC_PAGESIZE), skipped = (int64_t)(-(uintptr_t)data % page);
    int64_t length = (bytes - skipped) / page * page;
    if (length <= 0)
        return;
    void *start = (char *)data + skipped;
    madvise(start, length,
            madvise(start, length, MADV_WIPEONFORK) ? MADV_DONTNEED : MADV_KEEPONFORK);
}

static bool lies_within(const MlrtFile *file, int64_t offset, int64_t bytes) {
    return offset >= 0 && offset <= file->bytes - bytes;
}

bool mlrt_file_has(const MlrtFile *file, int64_t offset, const char *bytes) {
    size_t length = strlen(bytes);
    return lies_within(file, offset, (int64_t)length) &&
           !memcmp(file->data + offset, bytes, length);
}

uint64_t mlrt_file_number(const MlrtFile *file, int64_t offset, int bytes) {
    uint64_t number = 0;
    if (lies_within(file, offset, bytes))
        memcpy(&number, file->data + offset, bytes);
    return number;
}

bool mlrt_has_extension(const char *path, const char *extensions) {
    const char *dot = strrchr(path, '.');
    for (const char *at = extensions; dot && (at = strchr(at, '.')); at++)
        if (strcspn(at, " ") == strlen(dot) && !strncasecmp(at, dot, strlen(dot)))
            return true;
    return false;
}
