/* A model in memory on its devices, and the calls of its entry points. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "runtime/gpu.h"
#include "runtime/pool.h"
#include "runtime/sizes.h"
#include "runtime/tensor.h"

#define MLRT_CHUNK_BYTES (512 * MLRT_KIB)
#define MLRT_CANNOT_TRAIN                                                                          \
    "the model cannot train: it needs a `loss` and `optimizers`, or a `train_step`, and no "       \
    "--inference or --quantize"

typedef struct {
    int threads;
    uint64_t seed;
    bool infers, trains, accumulates; /* memory is set aside only for these */
    bool runs_ahead;                  /* calls may wait in a GPU's queue while more are submitted */
    MlrtPlace place; /* for a distributed model, with the link to the other ranks */
    MlrtLink *link;
} MlrtSettings;

typedef struct {
    int64_t nans, all;
} MlrtNonfinite;

/* Where a global's value stands. */
typedef struct {
    bool lacks_value; /* it must come from a file or the caller, and has not */
    bool is_given;    /* it did */
    bool is_counted;  /* training has started from it, and then it held `nonfinite` */
    MlrtNonfinite nonfinite;
} MlrtGlobalState;

/* What goes with the weights, which clones share. */
typedef struct {
    atomic_int users;
    pthread_rwlock_t lock; /* the library holds it, to read or to change all this */
    bool is_prepared;      /* the derived region follows from the weights as they are */
    bool has_copies;       /* the part of it that training uses does */
    bool is_counted;       /* true of the state of each parameter that training changes */
    bool *is_packed;       /* for each global: its room holds the form that inference keeps */
    bool is_row_major;     /* none does */
    MlrtGlobalState *states;
    int64_t lacking_count;
    MlrtArena arena;
} MlrtShared;

/* A submitted call of an entry point, in one of the engine's slots. */
typedef struct {
    const MlrtEntry *entry;
    MlrtControl *control;
    double *scalars; /* the outputs, one after another, if it has MLRT_GIVES_SCALARS */
    int64_t *sizes;  /* by slot, with those from data */
    int64_t *faults; /* the fault words of one device after another */
    const MlrtSizeCheck *failed_check; /* the one that cut it short, or NULL */
    bool is_not_finite;                /* `--debug` found a result to be so */
} MlrtCall;

typedef struct MlrtEngine {
    const MlrtModel *model;
    MlrtSettings settings;
    MlrtError *error;
    MlrtControl control;    /* for the next call */
    double *overrides;      /* likewise */
    const MlrtSizes *sizes; /* likewise; NULL for the entry point's usual ones */
    MlrtFrame frame;
    MlrtShared *shared;
    MlrtPool *pool;
    struct MlrtUploads *uploads; /* NULL without a GPU */
    double *profile;
    int64_t *profile_tasks; /* with `profile`: the tasks of each launch on the CPU */
    bool has_optimizer_state;
    bool poisons; /* for tests, by MLOWER_POISON: every call starts with NaN in its scratch */
    int device_count, devices[MLRT_MAX_DEVICES]; /* those in use, the CPU first */
    int slot_count;
    int64_t submitted, collected;
    MlrtCall calls[MLRT_SLOTS];
    char *call_memory;
    char *chunk; /* MLRT_CHUNK_BYTES, through which globals pass to files and back */
    MlrtArena arena;
} MlrtEngine;

/*
 * The weights are zeros until `mlrt_set_weights`, or are shared with `original` if that is not
 * NULL. All failures go to `error`, and calls do nothing while it is set. NULL on failure.
 */
MlrtEngine *mlrt_engine_create(const MlrtModel *model, MlrtSettings settings,
                               const MlrtEngine *original, MlrtError *error);
void mlrt_engine_destroy(MlrtEngine *engine);

/* Starts a call, when the engine is not full. The inputs are not needed once this returns. */
void mlrt_submit(MlrtEngine *engine, const MlrtEntry *entry, const void *const *inputs);
/* Waits for the oldest call, which stays readable until the next submit. It may have failed. */
const MlrtCall *mlrt_collect(MlrtEngine *engine);
/* Submits and collects, when no other call is pending. NULL on failure. */
const MlrtCall *mlrt_call(MlrtEngine *engine, const MlrtEntry *entry, const void *const *inputs);

static inline int64_t mlrt_override_count(const MlrtModel *model) {
    return model->group_count * MLRT_OVERRIDE_COUNT;
}

/* Every setting of the optimizers is the description's again. */
void mlrt_clear_overrides(MlrtEngine *engine);

static inline bool mlrt_has_pending(const MlrtEngine *engine) {
    return engine->submitted > engine->collected;
}

static inline bool mlrt_is_full(const MlrtEngine *engine) {
    return engine->submitted - engine->collected == engine->slot_count;
}

/* Whether an assertion, an index or `--debug` stopped a collected call. */
bool mlrt_has_fault(const MlrtEngine *engine, const MlrtCall *call);
/* The index that stopped a collected call, or 0. */
int64_t mlrt_faulty_index(const MlrtEngine *engine, const MlrtCall *call);
/* Adds a note that quotes the line to the engine's failure. Always false. */
bool mlrt_append_source_line(MlrtEngine *engine, const MlrtSourceLine *where);
/* Fails, with the loss's source line, if it is not finite. */
bool mlrt_check_loss(MlrtEngine *engine, double loss);

/* Initial values may take far more scratch than any step, so on the host they have it for the call.
 */
static inline bool mlrt_has_own_scratch(const MlrtEntry *entry, int device) {
    return entry->kind == MLRT_ENTRY_INIT && device == MLRT_CPU;
}

/* Calls `init`, `reset` or `init_optimizer`, with random numbers from the seed alone. */
bool mlrt_make_initial_values(MlrtEngine *engine, MlrtEntryKind kind);
/* Gives the optimizer its first state, unless it has one. */
bool mlrt_start_optimizer(MlrtEngine *engine);

/* Copies between the host and a place in a region, when no call is pending. */
bool mlrt_read(MlrtEngine *engine, int64_t device, int64_t region, int64_t offset, void *host,
               int64_t bytes);
bool mlrt_write(MlrtEngine *engine, int64_t device, int64_t region, int64_t offset,
                const void *host, int64_t bytes);

/* While `seconds` is not NULL, the time of each launch is added to `seconds[launch]`. */
void mlrt_profile(MlrtEngine *engine, double *seconds);

/* The bytes of a region that an engine with these settings allocates. */
int64_t mlrt_region_bytes(const MlrtModel *model, MlrtSettings settings, int device, int region);
