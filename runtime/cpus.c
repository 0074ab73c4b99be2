/*
 * /proc/self/cgroup names the process's group in each hierarchy, and /proc/self/mountinfo says
 * where that hierarchy is mounted. The quota of the group holds, and so does that of each group
 * above it.
 */
#include "runtime/cpus.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "runtime/base.h"

MlrtCpuSet mlrt_affinity(void) {
    MlrtCpuSet cpus = {0};
    sched_getaffinity(0, sizeof cpus, cpus.sets);
    return cpus;
}

int mlrt_count_cpus(const MlrtCpuSet *cpus) {
    return CPU_COUNT_S(sizeof *cpus, cpus->sets);
}

/* The `index`-th number of a small file; 0 when there is none. */
static long read_number(const char *folder, const char *name, int index) {
    char path[PATH_MAX], line[64] = "", *at = line;
    bool fits = snprintf(path, sizeof path, "%s/%s", folder, name) < (int)sizeof path;
    FILE *file = fits ? fopen(path, "re") : NULL;
    if (!file)
        return 0;
    long number = 0;
    if (fgets(line, sizeof line, file))
        for (int i = 0; i <= index; i++)
            number = strtol(at, &at, 10);
    fclose(file);
    return number;
}

static int within_group(int count, const char *folder, bool is_v2) {
    long quota = read_number(folder, is_v2 ? "cpu.max" : "cpu.cfs_quota_us", 0);
    long period =
        quota > 0 ? read_number(folder, is_v2 ? "cpu.max" : "cpu.cfs_period_us", is_v2) : 0;
    return period > 0 ? (int)MIN(count, mlrt_ceil_div(quota, period)) : count;
}

static bool lists_cpu(char *list) {
    for (const char *item; (item = strsep(&list, ","));)
        if (!strcmp(item, "cpu"))
            return true;
    return false;
}

/* The line is "ID PARENT DEVICE ROOT MOUNT-POINT OPTIONS... - TYPE SOURCE OPTIONS". */
static int within_mount(int count, char *line, const char *group, bool is_v2) {
    char *tail = strstr(line, is_v2 ? " - cgroup2 " : " - cgroup ");
    if (!tail || (!is_v2 && !lists_cpu(strrchr(tail, ' ') + 1)))
        return count;
    const char *root = NULL, *point = NULL;
    for (int field = 0; field < 5 && line; field++) {
        root = point;
        point = strsep(&line, " ");
    }
    if (!line)
        return count;
    /* A container has only its own group mounted, which the path starts with. */
    size_t hidden = strcmp(root, "/") != 0 ? strlen(root) : 0;
    char folder[PATH_MAX];
    snprintf(folder, sizeof folder, "%s%s", point,
             strncmp(group, root, hidden) ? "" : group + hidden);
    for (char *slash = folder + strlen(folder); slash && slash >= folder + strlen(point);
         slash = strrchr(folder, '/')) {
        *slash = '\0';
        count = within_group(count, folder, is_v2);
    }
    return count;
}

/* Gives the next line without its end, or NULL. `file` may be NULL. */
static char *next_line(FILE *file, char **line, size_t *capacity) {
    if (!file || getline(line, capacity, file) < 0)
        return NULL;
    (*line)[strcspn(*line, "\n")] = '\0';
    return *line;
}

static int within_hierarchy(int count, const char *group, bool is_v2) {
    FILE *mounts = fopen("/proc/self/mountinfo", "re");
    char *line = NULL;
    for (size_t capacity = 0; next_line(mounts, &line, &capacity);)
        count = within_mount(count, line, group, is_v2);
    free(line);
    if (mounts)
        fclose(mounts);
    return count;
}

/* Each line is "ID:CONTROLLERS:GROUP", with no controllers for version 2. */
int mlrt_within_quota(int count) {
    FILE *groups = fopen("/proc/self/cgroup", "re");
    char *line = NULL;
    for (size_t capacity = 0; next_line(groups, &line, &capacity);) {
        char *group = line;
        strsep(&group, ":");
        char *controllers = strsep(&group, ":");
        bool is_v2 = group && !*controllers;
        if (group && (is_v2 || lists_cpu(controllers)))
            count = within_hierarchy(count, group, is_v2);
    }
    free(line);
    if (groups)
        fclose(groups);
    return count;
}

int mlrt_cpu_count(void) {
    MlrtCpuSet allowed = mlrt_affinity();
    long count = mlrt_count_cpus(&allowed);
    return mlrt_within_quota((int)(count ? count : MAX(sysconf(_SC_NPROCESSORS_ONLN), 1)));
}
