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

static bool fail_to_write(MlrtLog *log, const char *path) {
    return mlrt_fail(&log->error, "cannot write %s: %s", path, strerror(errno));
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
    mlrt_set_log_descriptor(fileno(log->file));
    return true;
}

static void print_step(MlrtLog *log, int64_t epoch, const MlrtScalars *scalars) {
    fprintf(log->file, "{\"step\": %" PRId64, log->step);
    mlrt_print_scalars(log->file, scalars);
    fputs(", \"lr\": [", log->file);
    for (int64_t i = 0; i < log->rates.count; i++) {
        fputs(i ? ", " : "", log->file);
        mlrt_print_json_number(log->file, log->rates.values[i]);
    }
    fprintf(log->file, "], \"epoch\": %" PRId64, epoch);
    mlrt_print_watched(log->file, scalars);
}

static void add_event(MlrtLog *log, MlrtTag tag, double value) {
    mlrt_add_scalar_event(&log->events, log->step, tag, value);
}

/* The first element of a list has the list's own name, and the others `NAME/1` and so on. */
static void add_training_event(MlrtLog *log, const char *name, int64_t element, double value) {
    MlrtPhrase number = mlrt_phrase("%" PRId64, element);
    add_event(log, (MlrtTag){{"train", name, element ? number.text : NULL}}, value);
}

static void add_step_events(MlrtLog *log, int64_t epoch, const MlrtScalars *scalars) {
    MLRT_EACH_FIGURE (figure, scalars) {
        const MlrtTensor *tensor = &figure->output->tensor;
        double statistics[MLRT_STATISTIC_COUNT];
        if (mlrt_watched_statistics(figure, statistics))
            for (int i = 0; i < MLRT_STATISTIC_COUNT; i++)
                add_event(log, (MlrtTag){{"watch", tensor->name, mlrt_statistic_names[i]}},
                          statistics[i]);
        else if (!figure->output->is_watched)
            for (int64_t i = 0; i < mlrt_element_count(tensor); i++)
                add_training_event(log, tensor->name, i, figure[i].value);
    }
    for (int64_t i = 0; i < log->rates.count; i++)
        add_training_event(log, "lr", i, log->rates.values[i]);
    add_training_event(log, "epoch", 0, (double)epoch);
}

void mlrt_log_step(MlrtLog *log, const MlrtEngine *engine, const MlrtControl *control,
                   const MlrtScalars *scalars) {
    if (!mlrt_log_is_open(log))
        return;
    log->step = control->step + 1;
    log->is_in_line = true;
    mlrt_update_rates(&log->rates, engine, control);
    if (log->file)
        print_step(log, control->epoch + 1, scalars);
    if (log->events.file)
        add_step_events(log, control->epoch + 1, scalars);
}

void mlrt_log_validation(MlrtLog *log, const MlrtEvaluation *evaluation) {
    if (!log->is_in_line)
        return;
    if (log->file) {
        fputs(", \"validation\": ", log->file);
        mlrt_print_results_as_json(log->file, evaluation);
    }
    const MlrtEntry *entry = evaluation->dataset.entry;
    for (int64_t i = 0; log->events.file && i < entry->output_count; i++)
        add_event(log, (MlrtTag){{"validation", entry->outputs[i].tensor.name}},
                  evaluation->results[i]);
}

static void flush(MlrtLog *log, FILE *file, const char *path) {
    if (file && (fflush(file) || ferror(file)))
        fail_to_write(log, path);
}

void mlrt_end_log_line(MlrtLog *log) {
    if (!log->is_in_line)
        return;
    log->is_in_line = false;
    if (log->file)
        fputs("}\n", log->file);
    if ((log->file && __fpending(log->file) >= BUFFER_BYTES / 4) || mlrt_now() >= log->flush_time) {
        log->flush_time = mlrt_now() + FLUSH_SECONDS;
        flush(log, log->file, log->path);
        flush(log, log->events.file, log->events.path);
    }
}

static void sync_file(MlrtLog *log, FILE *file, const char *path) {
    flush(log, file, path);
    /* A pipe or a terminal cannot be synced. */
    if (file && fdatasync(fileno(file)) && errno != EINVAL)
        fail_to_write(log, path);
}

void mlrt_sync_log(MlrtLog *log) {
    mlrt_end_log_line(log);
    sync_file(log, log->file, log->path);
    sync_file(log, log->events.file, log->events.path);
}

static void close_file(MlrtLog *log, FILE **file, const char *path) {
    if (*file && fclose(*file))
        fail_to_write(log, path);
    *file = NULL;
}

void mlrt_close_log(MlrtLog *log) {
    mlrt_end_log_line(log);
    flush(log, log->file, log->path);
    flush(log, log->events.file, log->events.path);
    mlrt_set_log_descriptor(-1);
    close_file(log, &log->file, log->path);
    close_file(log, &log->events.file, log->events.path);
}
