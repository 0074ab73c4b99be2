/*
 * What generated code and the runtime agree on. They always come from the same build, so this may
 * change freely. Every member takes 8 bytes, which lets the compiler lay the structs out as words.
 */
#pragma once

#include <stdint.h>

typedef enum {
    MLRT_BOOL,
    MLRT_U8,
    MLRT_I32,
    MLRT_I64,
    MLRT_F32,
    MLRT_F64,
    MLRT_C64,
} MlrtDType;

/* Device 0 is the CPU, and device 1 + N is cuda:N. */
enum { MLRT_CPU = 0, MLRT_MAX_DEVICES = 17, MLRT_ALIGNMENT = 256 };
enum { MLRT_MOST_SIZES = 64 }; /* that have names */

typedef enum {
    MLRT_REGION_WEIGHTS,   /* parameters and buffers; clones share it */
    MLRT_REGION_DERIVED,   /* written by `prepare`; clones share it */
    MLRT_REGION_STATE,     /* of all sizes */
    MLRT_REGION_OPTIMIZER, /* needed only to train */
    MLRT_REGION_GRADIENTS, /* needed only to accumulate; starts as zeros */
    MLRT_REGION_CONSTANTS, /* starts as `MlrtDevice.constants` */
    MLRT_REGION_CONTROL,   /* an MlrtControl, then the overrides */
    MLRT_REGION_FAULTS,    /* an int64 for each fault site: 0, or the number that failed it */
    MLRT_REGION_INPUTS,    /* GPUs alone */
    MLRT_REGION_SCRATCH,
    MLRT_REGION_COUNT
} MlrtRegion;

/* Set on every device before a call. `batch` is 0 for the entry points that make initial values. */
typedef struct {
    int64_t seed, batch, step, epoch, total_steps;
    double lr_scale, gradient_scale;
    int64_t padding; /* how many of `MlrtEntry.padded_rows` are copies of the last real one */
} MlrtControl;

/* A double for each of these, for each optimizer group: what a library's caller has set, or -1. */
enum { MLRT_OVERRIDE_LR, MLRT_OVERRIDE_MOMENTUM, MLRT_OVERRIDE_COUNT };

/* A number that may follow the sizes, which are by slot: the named ones, then those from data. */
typedef struct {
    int64_t most;
    int64_t (*at)(const int64_t *sizes); /* NULL if it is always `most` */
    int64_t last_slot;                   /* the highest that it uses; -1 if none */
} MlrtDim;

static inline int64_t mlrt_dim(MlrtDim dim, const int64_t *sizes) {
    return dim.at ? dim.at(sizes) : dim.most;
}

/* As users see it: a complex tensor is MLRT_C64, with no axis for the pair. */
typedef struct {
    const char *name;
    int64_t dtype, rank;
    const int64_t *shape;
} MlrtTensor;

typedef enum { MLRT_PARAMETER, MLRT_BUFFER, MLRT_STATE, MLRT_OPTIMIZER_STATE } MlrtGlobalKind;

typedef enum { MLRT_PACKED_F32, MLRT_PACKED_BF16, MLRT_PACKED_INT8 } MlrtPackedForm;
enum { MLRT_INT8_BLOCK = 32 };

/* The form in which inference keeps a float32 weight; ir/packing.h describes it. */
typedef struct {
    int64_t form;
    int64_t batches, columns, taps, channels;
    int64_t batch_stride, column_stride, tap_stride, channel_stride; /* in the row-major weight */
    int64_t width, step, padded_columns, padded_depth;
    int64_t scales_offset, bytes;
} MlrtPacking;

typedef struct {
    MlrtTensor tensor;
    int64_t kind, device, region, offset;
    int64_t is_trainable;
    int64_t changes_in_training; /* it is trainable, or a step stores to it */
    int64_t needs_file;          /* it has no initial value, and must come from a weights file */
    int64_t size; /* for state: which combination of the listed sizes it belongs to */
    int64_t alias_count;
    const char *const *aliases;
    const MlrtPacking *packing; /* or NULL */
} MlrtGlobal;

/* How an axis of an input follows the named sizes. */
typedef struct {
    uint64_t sizes;        /* a bit for each that it uses */
    int64_t slope, offset; /* if it is `slope * size + offset`; else `slope` is 0 */
} MlrtAxis;

typedef struct {
    MlrtTensor tensor;    /* at the usual sizes */
    const MlrtDim *dims;  /* NULL if its shape is fixed */
    const MlrtAxis *axes; /* likewise */
    int64_t is_target;
    int64_t has_rows; /* its first axis may be padded; see `MlrtEntry.padded_rows` */
    int64_t has_range;
    double low, high;
} MlrtInput;

/* Input `input` must be at `offset` in that GPU's MLRT_REGION_INPUTS before the call. */
typedef struct {
    int64_t input, device, offset;
} MlrtUpload;

/* How the values that several batches or ranks give for a scalar become one. */
typedef enum {
    MLRT_MERGE_MEAN,
    MLRT_MERGE_MIN,
    MLRT_MERGE_MAX,
    MLRT_MERGE_LAST, /* a metric that covers all batches from number 0 on */
    MLRT_MERGE_NONE, /* one that should, but can be had for a single batch alone */
} MlrtMerge;

/* Dense, at `offset` in that device's MLRT_REGION_SCRATCH, until the next call. */
typedef struct {
    MlrtTensor tensor; /* these two are as in MlrtInput */
    const MlrtDim *dims;
    int64_t device, offset;
    int64_t has_rows; /* its first axis holds the padding of a short batch */
    int64_t merge;
    int64_t is_watched; /* this output and the next two are a value's MlrtWatchedScalars */
} MlrtOutput;

/* What a step gives for a watched value. Where it was not computed, the sums are all 0. */
typedef enum {
    MLRT_WATCHED_CALLS, /* 1 */
    MLRT_WATCHED_ELEMENTS,
    MLRT_WATCHED_SUM,
    MLRT_WATCHED_SQUARES,
    MLRT_WATCHED_MIN,
    MLRT_WATCHED_MAX,
    MLRT_WATCHED_COUNT
} MlrtWatchedScalars;

typedef struct {
    const char *text;   /* the source line, trimmed */
    const char *origin; /* " (from model.py:42)", or "" */
    int64_t line, column;
} MlrtSourceLine;

typedef enum { MLRT_PHASE_FORWARD, MLRT_PHASE_BACKWARD, MLRT_PHASE_UPDATE } MlrtPhase;

static inline const char *mlrt_phase_name(int64_t phase) {
    return (const char *[]){"forward", "backward", "update"}[phase];
}

/* For the profile, in the driver's order. */
typedef struct {
    const char *kernel; /* its name, or "copy" */
    int64_t device;
    MlrtSourceLine where;
    const char *module; /* its path; "" for the root */
    int64_t phase;
    double flops, bytes;
} MlrtLaunch;

/* `low` and `high` leave out NaN, and cross if there is nothing else. `nan` is one if there is any.
 */
typedef struct {
    double low, high, nan;
} MlrtGaugeRange;

typedef enum {
    MLRT_GAUGE_OPERATION,
    MLRT_GAUGE_GIVEN, /* an input or a global */
    MLRT_GAUGE_CONSTANT,
} MlrtGaugeKind;

/* The infinities of an operation's operands that cannot explain one in its result. */
enum { MLRT_ABSORBS_NOTHING, MLRT_ABSORBS_NEGATIVE_INFINITY, MLRT_ABSORBS_DIVISOR };

/* A value that `--debug` follows. */
typedef struct {
    const char *name; /* "exp", or "the input `x`" */
    const char *shape, *module;
    MlrtSourceLine where;
    int64_t kind, phase, absorbs;
    int64_t operand_count;
    const int64_t *operands; /* earlier gauges */
    int64_t device, place; /* of its range among that device's doubles; -1 if it is not measured */
    MlrtGaugeRange range;  /* then it has this one, joined with its operands' */
} MlrtGauge;

/* What a result may hold if no operation made it: a masked output has -inf by design. */
enum { MLRT_TOLERATES_NOTHING, MLRT_TOLERATES_GIVEN_INFINITY, MLRT_TOLERATES_ALL_GIVEN };

typedef struct {
    const char *name; /* "the loss" */
    int64_t gauge, tolerance;
} MlrtGaugedResult;

typedef struct {
    int64_t count, result_count;
    const MlrtGauge *all;
    const MlrtGaugedResult *results;
    /* Of the measured ranges, in MLRT_REGION_STATE. Each call writes over them. */
    int64_t offsets[MLRT_MAX_DEVICES], bytes[MLRT_MAX_DEVICES];
} MlrtGauges;

/* What a driver works on. */
typedef struct {
    char *regions[MLRT_MAX_DEVICES][MLRT_REGION_COUNT];
    const void *const *inputs; /* on the host: dense, and aligned to their elements */
    void **outputs; /* for each of an inference's: NULL, or where to make it in place of scratch */
    int64_t *sizes; /* by slot; the driver sets those from data */
    int64_t busy_tasks; /* so many keep all threads busy */
    struct MlrtEngine *engine;
    struct MlrtGpu *gpu; /* see runtime/gpu.h */
} MlrtFrame;

typedef void (*MlrtDriver)(MlrtFrame *frame);

typedef enum {
    MLRT_ENTRY_INIT,  /* parameters and buffers */
    MLRT_ENTRY_RESET, /* state */
    MLRT_ENTRY_INFER,
    MLRT_ENTRY_EVAL,           /* outputs: "loss", if the model has one, then the metrics */
    MLRT_ENTRY_TRAIN,          /* output 0 is the loss; all go to the log */
    MLRT_ENTRY_INIT_OPTIMIZER, /* after the weights are there */
    MLRT_ENTRY_ACCUMULATE,     /* output 0 is the loss; all go to the log, then those of `update` */
    MLRT_ENTRY_UPDATE,
    MLRT_ENTRY_PREPARE, /* before inference, whenever the weights have changed */
    MLRT_ENTRY_RATES,   /* of a program: the groups' learning rates, from the CPU's control alone */
} MlrtEntryKind;

typedef enum {
    MLRT_INFERS = 1 << 0,        /* it runs forward in evaluation mode */
    MLRT_TRAINS = 1 << 1,        /* only an engine that trains calls it */
    MLRT_RUNS_BACKWARD = 1 << 2, /* output 0 is the loss of a batch */
    MLRT_ENDS_STEP = 1 << 3,     /* it updates the parameters */
    MLRT_GIVES_SCALARS = 1 << 4, /* each output is an f64, or a short list of them */
    /* These follow from its launches. */
    MLRT_USES_DERIVED = 1 << 5,   /* training does for its bf16 copies, and keeps them up to date */
    MLRT_WRITES_WEIGHTS = 1 << 6, /* it stores to a parameter or a buffer */
} MlrtEntryFlag;

/* The values that a size may take, both ends included. A listed size has a range of one value. */
typedef struct {
    int64_t min, max, usual;
} MlrtRange;

/* Entry points of one kind and name are variants of each other: they differ in their ranges. */
typedef struct {
    const char *name;
    int64_t kind, flags;
    const MlrtRange *ranges; /* for each of `MlrtModel.size_names` */
    MlrtDim accepts;         /* 1 at the named sizes that pass its checks */
    int64_t size;            /* it uses the state globals that have this `size` */
    int64_t padded_rows;  /* those of its batch, if padding a short one changes no result; or 0 */
    int64_t too_few_rows; /* a batch with at most so many of those is not padded */
    /* Batches add to the same totals if they agree in this number, and in these named sizes. */
    int64_t total_set;
    uint64_t sizes_in_totals;
    MlrtDriver driver;
    int64_t input_count;
    const MlrtInput *inputs; /* forward's arguments in order, then the targets by name */
    int64_t upload_count;
    const MlrtUpload *uploads;
    int64_t output_count;
    const MlrtOutput *outputs;
    int64_t launch_count;
    const MlrtLaunch *launches;
    const MlrtGauges *gauges; /* NULL without `--debug` */
    int64_t scratch_bytes[MLRT_MAX_DEVICES];
} MlrtEntry;

typedef struct {
    MlrtSourceLine where;
    const char *message; /* of an assertion; NULL for an index, which has a range */
    MlrtDim low, high;
} MlrtFaultSite;

typedef struct {
    MlrtSourceLine where;
    const char *message;
    MlrtDim holds;
    int64_t compares; /* the message is followed by the values of these two */
    MlrtDim left, right;
} MlrtSizeCheck;

typedef struct {
    int64_t is_used;
    int64_t region_bytes[MLRT_REGION_COUNT]; /* for scratch, the most that any entry point needs */
    const void *constants;
} MlrtDevice;

/* Column-major, `offset` bytes into one of the launch's arguments. Strides count elements. */
typedef struct {
    int64_t argument, offset;
    int64_t alignment;     /* of its start */
    int64_t element_bytes; /* of a bf16, a float or a double */
    int64_t is_transposed, leading, batch_stride;
} MlrtMatrix;

/* One cuBLAS call: c[m, n] = a[m, k] b[k, n] + bias[m]. */
typedef struct {
    int64_t is_tf32;
    int64_t m, n, k, batch;
    /* It is made for each of so many runs of the launch's arguments. Several have one launch only.
     */
    int64_t members, member_arguments;
    MlrtMatrix a, b, c;
    MlrtMatrix bias; /* all zeros if there is none */
} MlrtGemm;

enum { MLRT_MOST_GPU_ARGUMENTS = 512 };

/* The int64 at `offset` bytes into an MlrtGpuKernel follows the sizes: its blocks, or a gemm's
 * side. */
typedef struct {
    int64_t offset;
    MlrtDim value;
} MlrtVaryingWord;

typedef struct {
    const char *name; /* in the images. A matmul has one only to add its bias, if cuBLAS cannot */
    int64_t blocks, threads, shared_bytes;
    int64_t takes_table; /* its one parameter is the array of the launch's arguments */
    MlrtGemm gemm;       /* all zeros if it is none */
    int64_t size_count;
    const MlrtDim *sizes; /* its parameters after the launch's arguments */
    int64_t word_count;
    const MlrtVaryingWord *words;
} MlrtGpuKernel;

typedef struct {
    int64_t architecture, is_ptx, bytes;
    const void *data;
    int64_t cuda_version; /* of the compiler that made it: 13000 for 13.0 */
} MlrtGpuImage;

typedef struct {
    const char *name;
    double value;
} MlrtSetting;

typedef struct {
    const char *name, *source_file;
    const char *cpu_name, *cpu_features; /* LLVM's: "+avx2,+fma,-avx512f" */
    MlrtDevice devices[MLRT_MAX_DEVICES];
    int64_t task_scratch_bytes; /* for each thread */
    int64_t global_count;
    const MlrtGlobal *globals;
    int64_t needs_weights; /* its initial values are only for `--fresh` and `bench` */
    int64_t layer_count;
    const char *const *layers; /* the paths of the built-in layers */
    int64_t adapter_setting_count;
    const MlrtSetting *adapter_settings; /* see runtime/adapter.h */
    int64_t fault_site_count;
    const MlrtFaultSite *fault_sites;
    MlrtSourceLine loss_line;
    int64_t debugs;      /* so a call must be collected before the next one is submitted */
    int64_t group_count; /* of those that take overrides: all in a library, and none in a program */
    const int64_t *takes_momentum; /* for each of them */

    int64_t entry_count;
    const MlrtEntry *entries; /* of each kind, the built-in one at the declared sizes comes first */
    int64_t size_name_count;
    const char *const *size_names;
    const MlrtRange *size_ranges; /* as declared: all of a range, and the first of a list */
    int64_t size_slot_count;

    int64_t embedded_weights_bytes;
    const void *embedded_weights; /* a safetensors file, or NULL */

    const struct MlrtTransport *transport; /* &mlrt_mpi_transport if it is distributed, or NULL */

    const struct MlrtGpuBackend *gpu; /* &mlrt_cuda_backend, or NULL: then none of it is linked */
    int64_t gpu_kernel_count;
    const MlrtGpuKernel *gpu_kernels;
    int64_t gpu_image_count;
    const MlrtGpuImage *gpu_images;
} MlrtModel;

/* A generated `main` calls this. */
int mlrt_main(const MlrtModel *model, int argc, char **argv);

/*
 * What drivers call. `launch` is a place in `MlrtEntry.launches`. None returns a status: the first
 * failure is kept in the engine, and later calls do nothing.
 */

/* One task of a CPU kernel. `scratch` is the thread's own, aligned to MLRT_ALIGNMENT. */
typedef void (*MlrtKernel)(void *const *args, int64_t task, void *scratch);

/* It follows the addresses in `args`, for a kernel whose sizes or tasks vary. */
typedef struct {
    const int64_t *sizes;
    int64_t task_count, busy_tasks;
} MlrtLaunchShape;

typedef struct {
    MlrtKernel kernel;
    void *const *args;
    int64_t task_count, launch;
} MlrtJob;

/* Runs all tasks of these jobs, which are independent, and returns when they are done. */
void mlrt_run_jobs(MlrtFrame *frame, const MlrtJob *jobs, int64_t job_count);

/* The tasks for a kernel whose points vary: a power of two, or `most`. */
int64_t mlrt_task_count(int64_t points, int64_t points_per_task, int64_t most);
/* Fails at the first that does not hold. */
void mlrt_check_sizes(MlrtFrame *frame, const MlrtSizeCheck *checks, int64_t count);

/* Starts to sum `count` floats over the ranks, in place. On a GPU, it is called in a segment. */
void mlrt_all_reduce(MlrtFrame *frame, int64_t launch, int64_t device, void *data, int64_t count,
                     int64_t dtype);
/* Later work on the device sees all sums that were started there. */
void mlrt_await(MlrtFrame *frame, int64_t launch, int64_t device);

extern const struct MlrtGpuBackend mlrt_cuda_backend;

/*
 * Queues `body`, a run of `mlrt_gpu_launch` calls on one GPU. It is captured as a graph, once for
 * each combination of the sizes that it uses: those in these slots.
 */
void mlrt_gpu_segment(MlrtFrame *frame, int64_t device, MlrtDriver body, const int64_t *slots,
                      int64_t slot_count);
/* A segment starts on stream 0. These hold for its next launch, which may overlap those of others.
 */
enum { MLRT_STREAMS = 4 };
void mlrt_gpu_choose_stream(MlrtFrame *frame, int64_t stream);
void mlrt_gpu_await_stream(MlrtFrame *frame, int64_t stream, int64_t launches);
void mlrt_gpu_launch(MlrtFrame *frame, int64_t launch, int64_t kernel, void *const *args,
                     int64_t arg_count);
/* Ordered with the work on both devices. It waits only when `to` is on the host. */
void mlrt_gpu_copy(MlrtFrame *frame, int64_t launch, int64_t to_device, void *to,
                   int64_t from_device, const void *from, int64_t bytes);
