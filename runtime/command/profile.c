#include "runtime/command/profile.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* Rows below this share of the time are summed up in one. */
#define LEAST_SHARE 0.002

/* Launches that are taken together, for one step. */
typedef struct {
    const MlrtLaunch *launch; /* the first */
    int path_length;          /* by module: how much of the launch's path names the row's */
    int64_t calls;
    double seconds, flops, bytes;
} Row;

typedef int (*Comparison)(const void *, const void *);

static int compare_kernels(const void *a, const void *b) {
    const MlrtLaunch *first = ((const Row *)a)->launch, *second = ((const Row *)b)->launch;
    int order = strcmp(first->kernel, second->kernel);
    return order ? order : (int)(first->device - second->device);
}

static int compare_lines(const void *a, const void *b) {
    return (int)(((const Row *)a)->launch->where.line - ((const Row *)b)->launch->where.line);
}

static int compare_modules(const void *a, const void *b) {
    const Row *first = a, *second = b;
    int order = first->path_length - second->path_length;
    return order ? order
                 : memcmp(first->launch->module, second->launch->module, first->path_length);
}

static int compare_phases(const void *a, const void *b) {
    return (int)(((const Row *)a)->launch->phase - ((const Row *)b)->launch->phase);
}

static int compare_times(const void *a, const void *b) {
    double first = ((const Row *)a)->seconds, second = ((const Row *)b)->seconds;
    return (first < second) - (first > second);
}

static void add_row(Row *sum, const Row *row) {
    sum->calls += row->calls;
    sum->seconds += row->seconds;
    sum->flops += row->flops;
    sum->bytes += row->bytes;
}

/* Joins the rows that compare equal, puts the slowest first, and returns how many are left. */
static int64_t group(Row *rows, int64_t count, Comparison compare) {
    qsort(rows, count, sizeof *rows, compare);
    int64_t groups = 0;
    for (int64_t i = 0; i < count; i++) {
        if (groups > 0 && !compare(&rows[groups - 1], &rows[i]))
            add_row(&rows[groups - 1], &rows[i]);
        else
            rows[groups++] = rows[i];
    }
    qsort(rows, groups, sizeof *rows, compare_times);
    return groups;
}

static void print_figures(const Row *row, double total) {
    double nanoseconds = MAX(row->seconds * 1e9, 1);
    printf("%11.1f %5.1f%% %6" PRId64 " %8.1f %7.1f  ", row->seconds * 1e6,
           100 * row->seconds / total, row->calls, row->flops / nanoseconds,
           row->bytes / nanoseconds);
}

static void print_kernel(const Row *row) {
    const MlrtLaunch *launch = row->launch;
    printf("%s (%s, line %" PRId64 ")%s\n", launch->kernel, mlrt_device_phrase(launch->device).text,
           launch->where.line, launch->where.origin);
}

static void print_line(const Row *row) {
    const MlrtSourceLine *where = &row->launch->where;
    printf("%" PRId64 "%s: %.100s\n", where->line, where->origin, mlrt_printable(where->text).text);
}

static void print_module(const Row *row) {
    if (row->path_length)
        puts(mlrt_printable(mlrt_phrase("%.*s", row->path_length, row->launch->module).text).text);
    else
        puts("(outside the layers)");
}

static void print_phase(const Row *row) {
    puts(mlrt_phase_name(row->launch->phase));
}

typedef struct {
    const char *heading;
    Comparison compare;
    void (*print_name)(const Row *row);
    bool nests; /* a launch counts for its module, and for each one around that */
} Grouping;

static void print_table(const Grouping *grouping, const Row *rows, int64_t count, Row total) {
    Row rest = {0};
    printf("\n    us/step  share  calls  GFLOP/s    GB/s  %s\n",
           mlrt_printable(grouping->heading).text);
    for (const Row *row = rows; row < rows + count; row++) {
        if (row->seconds < LEAST_SHARE * total.seconds) {
            add_row(&rest, row);
            continue;
        }
        print_figures(row, total.seconds);
        grouping->print_name(row);
    }
    if (rest.calls && !grouping->nests) {
        print_figures(&rest, total.seconds);
        puts("the rest");
    }
    print_figures(&total, total.seconds);
    puts("all");
}

static bool print_grouped(MlrtArena *arena, const Grouping *grouping, const MlrtProfile *profile) {
    Row *rows = NULL, total = {0};
    int64_t count = 0;
    for (int64_t i = 0; i < profile->entry->launch_count; i++) {
        const MlrtLaunch *launch = &profile->entry->launches[i];
        Row row = {launch, 0, 1, profile->seconds[i], launch->flops, launch->bytes};
        add_row(&total, &row);
        for (const char *rest = launch->module;; rest++) {
            rest += strcspn(rest, grouping->nests ? "." : "");
            row.path_length = (int)(rest - launch->module);
            rows = mlrt_grow(arena, rows, count, sizeof *rows);
            if (!rows)
                return false;
            rows[count++] = row;
            if (!*rest)
                break;
        }
    }
    if (rows)
        print_table(grouping, rows, group(rows, count, grouping->compare), total);
    return true;
}

static void print_peaks(MlrtEngine *engine, const MlrtEntry *entry) {
    bool is_busy[MLRT_MAX_DEVICES] = {0};
    for (int64_t i = 0; i < entry->launch_count; i++)
        is_busy[entry->launches[i].device] = true;
    putchar('\n');
    for (int device = 0; device < MLRT_MAX_DEVICES; device++) {
        if (!is_busy[device])
            continue;
        MlrtPeak peak = mlrt_measure_peak(engine, device);
        printf("measured peak of %s: ", mlrt_device_phrase(device).text);
        if (peak.flops > 0)
            printf("%.1f GFLOP/s in float32, ", peak.flops * 1e-9);
        printf("%.1f GB/s beyond the caches\n", peak.bytes * 1e-9);
    }
}

bool mlrt_print_profile(MlrtCommand *command, const MlrtProfile *profile) {
    const Grouping groupings[] = {
        {"kernel", compare_kernels, print_kernel, false},
        {command->model->source_file, compare_lines, print_line, false},
        {"module, with those inside it", compare_modules, print_module, true},
        {"phase", compare_phases, print_phase, false},
    };
    for (int i = 0; i < MLRT_COUNT_OF(groupings); i++)
        if (!print_grouped(&command->arena, &groupings[i], profile))
            return false;
    if (profile->entry->launch_count > 0)
        print_peaks(command->engine, profile->entry);
    return !command->error.failed;
}
