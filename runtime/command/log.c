#include "runtime/command/log.h"

#include <errno.h>
#include <inttypes.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "runtime/files/scanner.h"

/* Lines are written whole, before the buffer is full, and soon enough for someone who watches. */
enum { BUFFER_BYTES = 1 << 16, FLUSH_LINES = 256 };
#define FLUSH_SECONDS 0.2

static bool fail_to_write(MlrtLog *log) {
    return mlrt_fail(log->error, "cannot write %s: %s", log->path, strerror(errno));
}

/* A run that was killed logged steps past its checkpoint, and maybe a part of a line. */
static int64_t kept_length(const MlrtFile *file, int64_t kept_steps) {
    const char *end = memrchr(file->data, '\n', file->bytes);
    while (end) {
        const char *previous = memrchr(file->data, '\n', end - file->data);
        MlrtScanner line = {.at = previous ? previous + 1 : file->data, .end = end};
        int64_t step;
        if (!mlrt_scan_word(&line, "{\"step\":") || !mlrt_scan_count(&line, &step) ||
            step <= kept_steps)
            return end + 1 - file->data;
        end = previous;
    }
    return 0;
}

static bool cut_back(MlrtLog *log, int64_t kept_steps) {
    struct stat status;
    if (fstat(fileno(log->file), &status) || !S_ISREG(status.st_mode))
        return true;
    MlrtArena arena = {.error = log->error};
    MlrtFile old;
    int64_t length = 0;
    if (kept_steps > 0 && mlrt_map_file(&arena, log->path, &old))
        length = kept_length(&old, kept_steps);
    mlrt_arena_free(&arena);
    return !log->error->failed && (!ftruncate(fileno(log->file), length) || fail_to_write(log));
}

bool mlrt_open_log(MlrtLog *log, MlrtArena *arena, const char *path, int64_t kept_steps) {
    *log = (MlrtLog){.path = path, .error = arena->error};
    if (!path)
        return true;
    char *buffer = mlrt_allocate(arena, BUFFER_BYTES, 1);
    log->file = buffer ? fopen(path, "ae") : NULL;
    if (!log->file)
        return fail_to_write(log);
    setvbuf(log->file, buffer, _IOFBF, BUFFER_BYTES);
    return cut_back(log, kept_steps);
}

void mlrt_log_step(MlrtLog *log, int64_t step, int64_t epoch, const MlrtScalars *scalars) {
    if (!log->file)
        return;
    fprintf(log->file, "{\"step\": %" PRId64, step);
    mlrt_print_scalars(log->file, scalars);
    fprintf(log->file, ", \"epoch\": %" PRId64, epoch);
    log->is_in_line = true;
}

void mlrt_log_validation(MlrtLog *log, const MlrtEvaluation *evaluation) {
    if (!log->is_in_line)
        return;
    fputs(", \"validation\": ", log->file);
    mlrt_print_means_as_json(log->file, evaluation);
}

static bool flush(MlrtLog *log) {
    log->unflushed_lines = 0;
    log->flush_time = mlrt_now() + FLUSH_SECONDS;
    return (!fflush(log->file) && !ferror(log->file)) || fail_to_write(log);
}

bool mlrt_end_log_line(MlrtLog *log) {
    if (!log->is_in_line)
        return true;
    log->is_in_line = false;
    fputs("}\n", log->file);
    return (++log->unflushed_lines < FLUSH_LINES && mlrt_now() < log->flush_time) || flush(log);
}

bool mlrt_sync_log(MlrtLog *log) {
    if (!log->file)
        return true;
    /* A pipe or a terminal cannot be synced. */
    return mlrt_end_log_line(log) && flush(log) &&
           (!fdatasync(fileno(log->file)) || errno == EINVAL || fail_to_write(log));
}

bool mlrt_close_log(MlrtLog *log) {
    FILE *file = log->file;
    if (!file)
        return true;
    bool is_written = mlrt_end_log_line(log) && flush(log);
    log->file = NULL;
    return (!fclose(file) || fail_to_write(log)) && is_written;
}
