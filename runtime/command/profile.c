#include "runtime/command/profile.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* Rows below this share of the time are summed up in one. */
#define LEAST_SHARE 0.002

/* Launches that are taken together, for one step. */
typedef struct {
    const MlrtLaunch *launch; /* the first */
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

static void print_table(const MlrtModel *model, const Row *rows, int64_t count, bool by_kernel) {
    Row total = {0}, rest = {0};
    for (int64_t i = 0; i < count; i++)
        add_row(&total, &rows[i]);
    printf("\n    us/step  share  calls  GFLOP/s    GB/s  %s\n",
           by_kernel ? "kernel" : model->source_file);
    for (const Row *row = rows; row < rows + count; row++) {
        const MlrtLaunch *launch = row->launch;
        if (row->seconds < LEAST_SHARE * total.seconds) {
            add_row(&rest, row);
            continue;
        }
        print_figures(row, total.seconds);
        if (by_kernel)
            printf("%s (%s, line %" PRId64 ")%s\n", launch->kernel,
                   mlrt_device_phrase(launch->device).text, launch->where.line,
                   launch->where.origin);
        else
            printf("%" PRId64 "%s: %.100s\n", launch->where.line, launch->where.origin,
                   launch->where.text);
    }
    if (rest.calls) {
        print_figures(&rest, total.seconds);
        puts("the rest");
    }
    print_figures(&total, total.seconds);
    puts("all");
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

bool mlrt_print_profile(MlrtCommand *command, const MlrtEntry *entry, const double *seconds,
                        int64_t steps) {
    Row *rows = mlrt_allocate(&command->arena, entry->launch_count, sizeof *rows);
    if (!rows || entry->launch_count == 0)
        return rows != NULL;
    for (int by_kernel = 1; by_kernel >= 0; by_kernel--) {
        for (int64_t i = 0; i < entry->launch_count; i++) {
            const MlrtLaunch *launch = &entry->launches[i];
            rows[i] = (Row){launch, 1, seconds[i] / (double)steps, launch->flops, launch->bytes};
        }
        int64_t count =
            group(rows, entry->launch_count, by_kernel ? compare_kernels : compare_lines);
        print_table(command->model, rows, count, by_kernel);
    }
    print_peaks(command->engine, entry);
    return !command->error.failed;
}
