/*
 * `bench --trace`: one step in Chrome's trace format. The launches lie end to end, as the profile
 * runs them, each at its mean time. A device has a track, and the phases and modules have one each.
 */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/command/profile.h"
#include "runtime/files/output.h"
#include "runtime/files/scanner.h"

enum { PHASE_TRACK = 1, MODULE_TRACK, FIRST_DEVICE_TRACK };

static void print_track(FILE *out, int64_t track, const char *name) {
    fprintf(out,
            "%s\n{\"ph\": \"M\", \"name\": \"thread_name\", \"pid\": 1, \"tid\": %" PRId64
            ", \"args\": {\"name\": \"%s\"}}",
            track == PHASE_TRACK ? "" : ",", track, name);
}

/* Whole nanoseconds, so that a span ends exactly where the next one starts. */
static int64_t duration(const MlrtProfile *profile, int64_t launch) {
    return llround(profile->seconds[launch] * 1e9);
}

/* Leaves the event's object open. */
static void begin_span(FILE *out, int64_t track, const char *name, int64_t start, int64_t end) {
    fprintf(out,
            ",\n{\"ph\": \"X\", \"pid\": 1, \"tid\": %" PRId64
            ", \"ts\": %.3f, \"dur\": %.3f, \"name\": ",
            track, (double)start / 1e3, (double)(end - start) / 1e3);
    mlrt_print_json_string(out, name);
}

static void print_launches(FILE *out, const MlrtProfile *profile) {
    for (int64_t i = 0, now = 0; i < profile->entry->launch_count; now += duration(profile, i++)) {
        const MlrtLaunch *launch = &profile->entry->launches[i];
        begin_span(out, FIRST_DEVICE_TRACK + launch->device, launch->kernel, now,
                   now + duration(profile, i));
        fprintf(out, ", \"cat\": \"%s\", \"args\": {\"flops\": %.0f, \"bytes\": %.0f, \"module\": ",
                mlrt_phase_name(launch->phase), launch->flops, launch->bytes);
        mlrt_print_json_string(out, launch->module);
        if (launch->device == MLRT_CPU)
            fprintf(out, ", \"tasks\": %" PRId64, profile->tasks[i]);
        fputs(", \"line\": ", out);
        mlrt_print_json_string(
            out, mlrt_phrase("%" PRId64 "%s", launch->where.line, launch->where.origin).text);
        fputs(", \"statement\": ", out);
        mlrt_print_json_string(out, launch->where.text);
        fputs("}}", out);
    }
}

static const char *name_on(int track, const MlrtLaunch *launch) {
    return track == PHASE_TRACK ? mlrt_phase_name(launch->phase) : launch->module;
}

/* A span for each run of launches that have one name on this track. */
static void print_runs(FILE *out, const MlrtProfile *profile, int track) {
    const MlrtEntry *entry = profile->entry;
    for (int64_t i = 0, now = 0; i < entry->launch_count;) {
        const char *name = name_on(track, &entry->launches[i]);
        int64_t start = now;
        while (i < entry->launch_count && !strcmp(name, name_on(track, &entry->launches[i])))
            now += duration(profile, i++);
        if (!*name)
            continue;
        begin_span(out, track, name, start, now);
        fputc('}', out);
    }
}

static void print_trace(FILE *out, const MlrtEngine *engine, const MlrtProfile *profile) {
    fputs("{\"traceEvents\": [", out);
    print_track(out, PHASE_TRACK, "phase");
    print_track(out, MODULE_TRACK, "module");
    for (int i = 0; i < engine->device_count; i++)
        print_track(out, FIRST_DEVICE_TRACK + engine->devices[i],
                    mlrt_device_phrase(engine->devices[i]).text);
    print_runs(out, profile, PHASE_TRACK);
    print_runs(out, profile, MODULE_TRACK);
    print_launches(out, profile);
    fputs("\n]}\n", out);
}

bool mlrt_write_trace(MlrtCommand *command, const MlrtProfile *profile, const char *path) {
    char *text = NULL;
    size_t bytes = 0;
    FILE *out = open_memstream(&text, &bytes);
    if (out)
        print_trace(out, command->engine, profile);
    if (!out || fclose(out)) {
        mlrt_fail(&command->error, "cannot write %s: out of memory", path);
    } else {
        MlrtOutputFile file;
        if (mlrt_output_open(&file, path, &command->error))
            mlrt_output_write(&file, 0, text, (int64_t)bytes);
        mlrt_output_close(&file);
    }
    free(text);
    return !command->error.failed;
}
