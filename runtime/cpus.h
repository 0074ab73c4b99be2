/* How many CPUs the process may use, by its affinity and by the quotas of its cgroups. */
#pragma once

#include <sched.h>

/* One `cpu_set_t` holds 1024 CPUs, and a kernel that is built for more refuses it. */
typedef struct {
    cpu_set_t sets[64];
} MlrtCpuSet;

/* The CPUs that this thread may run on; none if the system does not say. */
MlrtCpuSet mlrt_affinity(void);
int mlrt_count_cpus(const MlrtCpuSet *cpus);

/* So many CPUs, or as many as the quotas allow if that is fewer. */
int mlrt_within_quota(int count);
int mlrt_cpu_count(void);
