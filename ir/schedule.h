/* What the back ends compile: kernels, the order of their launches, and where each buffer lies. */
#pragma once

#include "ir/kernel.h"

/* Each device has each region. Regions and the buffers in them are aligned to this many bytes. */
enum { REGION_ALIGNMENT = 256 };

typedef enum {
    REGION_WEIGHTS, /* parameters and buffers */
    REGION_DERIVED,
    REGION_STATE,
    REGION_OPTIMIZER,
    REGION_GRADIENTS,
    REGION_CONSTANTS,
    REGION_CONTROL, /* Control c is at 8 * c */
    REGION_FAULTS,  /* fault site i is an i64 at 8 * i: 0, or the number that failed its check */
    REGION_INPUTS,  /* on a GPU. The CPU reads inputs where the caller has them */
    REGION_SCRATCH, /* temporaries and outputs */
    REGION_COUNT
} Region;

typedef struct {
    Region region;
    Device device;
    int64_t bytes; /* at the largest sizes */
    Dim exact_bytes;
    int64_t offset;           /* in the region; set by the memory pass */
    const Global *global;     /* or NULL */
    int port;                 /* for REGION_INPUTS */
    int output;               /* 1 + its port, if the caller may give it memory; else 0 */
    int id;                   /* in `Schedule.buffers` */
    bool is_written_in_parts; /* no two launches write the same element */
    bool is_assertion_result; /* nothing reads it, but its store stays for the check's sake */
    bool yields_to_reader; /* one kernel reads it, and a cuBLAS call may store that one's result */
} Buffer;

/* How many launches have read a buffer, and how many have written it. */
typedef struct {
    int reads, writes;
} AccessCount;

typedef struct {
    Buffer *buffer;
    Dim offset;          /* in bytes */
    AccessCount follows; /* in the order that fusion gave, which the verifier holds later ones to */
} Argument;

typedef struct {
    /* NULL for a copy between devices, of `copy_bytes` from args[1] to args[0]. */
    Kernel *kernel;
    Dim copy_bytes;
    Device device; /* of a copy: where it arrives */
    VEC(Argument) args;
    Guard guard;
    Dim symbol; /* that a KERNEL_SIZE sets */
    const Origin *origin;
    /* Why it is not fused into the kernel that it shares the most with, and that one's origin. */
    const char *why_unfused;
    const Origin *unfused_from;
    /* Runs in parallel with the previous launch, in one wave: no barrier is needed between them. */
    bool joins_previous;
    /* It makes again what was dropped to save memory, so it must not run earlier than it stands. */
    bool is_replay;
} Launch;

typedef struct Schedule {
    VEC(Buffer *) buffers;
    VEC(Launch) launches;
    VEC(Buffer *) outputs; /* for each output port; dense, in REGION_SCRATCH */
    int64_t scratch_bytes[DEVICE_END], input_bytes[DEVICE_END];
} Schedule;

typedef struct {
    const Origin *origin;
    const char *message; /* of an assertion; NULL for an index, which has a range */
    Dim low, high;
} FaultSite;

typedef struct Plan {
    VEC(Kernel *) kernels; /* no two are equal */
    VEC(FaultSite) fault_sites;
    bool has_offsets; /* the memory pass has run */
    bool uses_device[DEVICE_END];
    /* For REGION_SCRATCH and REGION_INPUTS, the most that any entry point needs. */
    int64_t region_bytes[DEVICE_END][REGION_COUNT];
    Text constants[DEVICE_END]; /* the contents of REGION_CONSTANTS */
} Plan;

Region global_region(const Global *global);
const char *region_name(Region region);

bool launch_reads(const Launch *launch, int argument);
bool launch_writes(const Launch *launch, int argument);
/* The launch after the last of the wave that begins with `first`. */
int wave_end(const Schedule *schedule, int first);
/* Adds a launch to the counts, which are by buffer id. */
void count_accesses(const Launch *launch, AccessCount *counts);
/* By buffer id: how many arguments it is, and one more for an output, which is never free. */
int *count_uses(Arena *arena, const Schedule *schedule);

/* The hazard rule: the other accesses to its buffer that an access must keep its order with. */
typedef struct {
    bool with_reads, with_writes;
} Hazards;

Hazards hazards_of(const Buffer *buffer, bool reads, bool writes);

/* The highest levels that have read and written a buffer, for the passes that reorder launches. */
typedef struct {
    int64_t read, written;
} LastAccess;

/* The highest level that an access must not pass or run beside, in either direction; or 0. */
int64_t last_hazard(Hazards hazards, LastAccess last);
/* The same over all of a launch's arguments. `last` is by buffer id. */
int64_t last_dependency(const Launch *launch, const LastAccess *last);
void record_accesses(const Launch *launch, int64_t level, LastAccess *last);
