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
    int64_t bytes;
    int64_t offset;           /* in the region; set by the memory pass */
    const Global *global;     /* or NULL */
    int port;                 /* for REGION_INPUTS */
    int id;                   /* in `Schedule.buffers` */
    bool is_written_in_parts; /* no two launches write the same element */
    bool is_assertion_result; /* nothing reads it, but its store stays for the check's sake */
    bool yields_to_reader; /* one kernel reads it, and a cuBLAS call may store that one's result */
} Buffer;

typedef struct {
    Buffer *buffer;
    int64_t offset; /* in bytes */
} Argument;

typedef struct {
    /* NULL for a copy between devices, of `copy_bytes` from args[1] to args[0]. */
    Kernel *kernel;
    int64_t copy_bytes;
    Device device; /* of a copy: where it arrives */
    VEC(Argument) args;
    const Origin *origin;
    /* This CPU launch neither needs nor disturbs those since the last one that lacks the flag. */
    bool joins_previous;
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
    int64_t low, high;
} FaultSite;

typedef struct Plan {
    VEC(Kernel *) kernels; /* no two are equal */
    VEC(FaultSite) fault_sites;
    bool uses_device[DEVICE_END];
    /* For REGION_SCRATCH and REGION_INPUTS, the most that any entry point needs. */
    int64_t region_bytes[DEVICE_END][REGION_COUNT];
    Text constants[DEVICE_END]; /* the contents of REGION_CONSTANTS */
} Plan;

Region global_region(const Global *global);
const char *region_name(Region region);
