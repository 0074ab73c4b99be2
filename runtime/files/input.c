#include "runtime/files/input.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

/* How much of a file is looked at to tell its kind. */
enum { SAMPLE_BYTES = 512 };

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

bool mlrt_file_starts_with(const MlrtFile *file, const char *magic) {
    return (size_t)file->bytes >= strlen(magic) && !memcmp(file->data, magic, strlen(magic));
}

static bool sample_has(const MlrtFile *file, const char *text) {
    return memmem(file->data, MIN(file->bytes, SAMPLE_BYTES), text, strlen(text)) != NULL;
}

static bool is_text(const MlrtFile *file) {
    if (mlrt_file_starts_with(file, "\xff\xfe") || mlrt_file_starts_with(file, "\xfe\xff"))
        return true;
    for (int64_t i = 0; i < MIN(file->bytes, SAMPLE_BYTES); i++) {
        unsigned char byte = file->data[i];
        if (byte < ' ' && byte != '\t' && byte != '\n' && byte != '\r')
            return false;
    }
    return true;
}

/* What the file is, and the remedy: the text before its path, and after. */
typedef struct {
    const char *kind, *before, *after;
} Advice;

static Advice recognise(const MlrtFile *file) {
    bool is_zip = mlrt_file_starts_with(file, "PK\3\4");
    bool is_pickle =
        file->bytes > 2 && file->data[0] == '\x80' && file->data[1] >= 2 && file->data[1] <= 5;
    if (is_zip && sample_has(file, ".npy"))
        return (Advice){"a NumPy .npz archive",
                        "convert it in Python: safetensors.numpy.save_file(dict(numpy.load(\"",
                        "\")), \"converted.safetensors\")"};
    if (is_pickle || (is_zip && (sample_has(file, ".pkl") || sample_has(file, "/.format_version"))))
        return (Advice){"a PyTorch pickle",
                        "convert it in Python: safetensors.torch.save_file({k: v.contiguous()"
                        ".clone() for k, v in torch.load(\"",
                        "\", map_location=\"cpu\").items()}, \"converted.safetensors\")"};
    if (is_zip || mlrt_file_starts_with(file, "\x1f\x8b"))
        return (Advice){"compressed", "unpack ", " first"};
    if (mlrt_file_starts_with(file, "\x93NUMPY"))
        return (Advice){"a NumPy .npy file", "as data, name what it holds: --data NAME=", ""};
    if (file->bytes > 8 && file->data[7] == 0 && file->data[8] == '{')
        return (Advice){"a safetensors file", "give it without a name or a type: --data ", ""};
    if (mlrt_file_starts_with(file, "version https://git-lfs"))
        return (Advice){"a Git LFS pointer", "fetch ", " with `git lfs pull`"};
    if (mlrt_file_starts_with(file, "{") && is_text(file))
        return (Advice){"JSON text", NULL, NULL};
    if (is_text(file))
        return (Advice){"text, such as CSV",
                        "convert a table of numbers in Python: numpy.save(\"table.npy\", "
                        "numpy.loadtxt(\"",
                        "\", delimiter=\",\")), with skiprows=1 if it has a header; then give "
                        "--data NAME=table.npy"};
    return (Advice){0};
}

bool mlrt_refuse_format(const MlrtFile *file, const char *expected, MlrtError *error) {
    if (file->bytes == 0)
        return mlrt_fail(error, "%s is empty", file->path);
    Advice advice = recognise(file);
    if (!advice.kind)
        return mlrt_fail(error, "%s is not %s", file->path, expected);
    mlrt_fail(error, "%s is %s, not %s", file->path, advice.kind, expected);
    return advice.before &&
           mlrt_error_append(error, "\nhelp: %s%s%s", advice.before, file->path, advice.after);
}
