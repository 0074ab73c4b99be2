#include "runtime/command/log.h"

#include <errno.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <math.h>
#include <stdio_ext.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "runtime/files/scanner.h"

/* Lines are written whole, before the buffer is full, and soon enough for someone who watches. */
enum { BUFFER_BYTES = 1 << 16 };
#define FLUSH_SECONDS 0.2

static bool fail_to_write(MlrtLog *log) {
    return mlrt_fail(&log->error, "cannot write %s: %s", log->path, strerror(errno));
}

/* The standard output or error, if it is open on this file; else -1. */
static int standard_stream(const char *path) {
    struct stat file, stream;
    for (int descriptor = STDOUT_FILENO; descriptor <= STDERR_FILENO; descriptor++)
        if (!stat(path, &file) && !fstat(descriptor, &stream) && !S_ISCHR(file.st_mode) &&
            file.st_dev == stream.st_dev && file.st_ino == stream.st_ino)
            return descriptor;
    return -1;
}

bool mlrt_log_is_stream(const char *path) {
    struct stat file;
    return (!stat(path, &file) && !S_ISREG(file.st_mode)) || standard_stream(path) >= 0 ||
           !fnmatch("/dev/fd/*", path, 0) || !fnmatch("/proc/*/fd/*", path, 0);
}

static bool has_loss(MlrtScanner *line, double loss) {
    char number[32] = "";
    if (!mlrt_scan_word(line, ",") || !mlrt_scan_word(line, "\"loss\":"))
        return false;
    memcpy(number, line->at, MIN(line->end - line->at, (int64_t)sizeof number - 1));
    return isnan(loss) || strtod(number, NULL) == loss;
}

/*
 * The length up to the line of the position's step, or 0 if the log has none with its loss. A run
 * that was killed logged steps past its checkpoint, and maybe a part of a line.
 */
static int64_t kept_length(const MlrtFile *file, const MlrtPosition *position) {
    const char *end = memrchr(file->data, '\n', file->bytes);
    while (end) {
        const char *previous = memrchr(file->data, '\n', end - file->data);
        MlrtScanner line = {.at = previous ? previous + 1 : file->data, .end = end};
        int64_t step;
        if (!mlrt_scan_word(&line, "{\"step\":") || !mlrt_scan_count(&line, &step))
            break;
        if (step <= position->step)
            return step == position->step && has_loss(&line, position->loss) ? end + 1 - file->data
                                                                             : 0;
        end = previous;
    }
    return 0;
}

bool mlrt_cut_log_back(const char *path, const MlrtPosition *position) {
    MlrtError ignored = {0};
    MlrtArena arena = {.error = &ignored};
    MlrtFile old;
    int64_t length = mlrt_map_file(&arena, path, &old) ? kept_length(&old, position) : 0;
    mlrt_arena_free(&arena);
    return length > 0 && !truncate(path, length);
}

bool mlrt_open_log(MlrtLog *log, MlrtArena *arena, const char *path) {
    log->path = path;
    char *buffer = mlrt_allocate(arena, BUFFER_BYTES, 1);
    /* Opened anew, the file would have a second offset, and messages would write over lines. */
    int stream = standard_stream(path);
    if (buffer)
        log->file = stream >= 0 ? fdopen(dup(stream), "w") : fopen(path, "ae");
    if (!log->file)
        return mlrt_fail(arena->error, "cannot write %s: %s", path, strerror(errno));
    setvbuf(log->file, buffer, _IOFBF, BUFFER_BYTES);
    return true;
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
    mlrt_print_results_as_json(log->file, evaluation);
}

static void flush(MlrtLog *log) {
    log->flush_time = mlrt_now() + FLUSH_SECONDS;
    if (fflush(log->file) || ferror(log->file))
        fail_to_write(log);
}

void mlrt_end_log_line(MlrtLog *log) {
    if (!log->is_in_line)
        return;
    log->is_in_line = false;
    fputs("}\n", log->file);
    if (__fpending(log->file) >= BUFFER_BYTES / 4 || mlrt_now() >= log->flush_time)
        flush(log);
}

void mlrt_sync_log(MlrtLog *log) {
    if (!log->file)
        return;
    mlrt_end_log_line(log);
    flush(log);
    /* A pipe or a terminal cannot be synced. */
    if (fdatasync(fileno(log->file)) && errno != EINVAL)
        fail_to_write(log);
}

void mlrt_close_log(MlrtLog *log) {
    if (!log->file)
        return;
    mlrt_end_log_line(log);
    flush(log);
    if (fclose(log->file))
        fail_to_write(log);
    log->file = NULL;
}
