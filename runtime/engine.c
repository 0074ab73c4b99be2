/* The life of an engine: its devices, its regions and its slots. calls.c puts it to work. */
#include "runtime/engine.h"

#include <stdlib.h>
#include <string.h>

#include "runtime/cpus.h"
#include "runtime/machine.h"
#include "runtime/uploads.h"

static bool is_shared(int region) {
    return region == MLRT_REGION_WEIGHTS || region == MLRT_REGION_DERIVED;
}

static bool prepares(const MlrtModel *model, MlrtSettings settings) {
    MLRT_EACH_ENTRY (entry, model)
        if (settings.trains && entry->flags & MLRT_TRAINS && entry->flags & MLRT_USES_DERIVED)
            return true;
    return settings.infers;
}

static bool is_called(const MlrtModel *model, MlrtSettings settings, const MlrtEntry *entry) {
    const int64_t whole_step = MLRT_RUNS_BACKWARD | MLRT_ENDS_STEP;
    if (entry->kind == MLRT_ENTRY_PREPARE)
        return prepares(model, settings);
    if (entry->flags & whole_step)
        return settings.trains &&
               settings.accumulates != ((entry->flags & whole_step) == whole_step);
    return (settings.infers || !(entry->flags & MLRT_INFERS)) &&
           (settings.trains || !(entry->flags & MLRT_TRAINS));
}

static int64_t scratch_bytes(const MlrtModel *model, MlrtSettings settings, int device) {
    int64_t bytes = 0;
    MLRT_EACH_ENTRY (entry, model)
        if (is_called(model, settings, entry) && !mlrt_has_own_scratch(entry, device))
            bytes = MAX(bytes, entry->scratch_bytes[device]);
    return bytes;
}

int64_t mlrt_region_bytes(const MlrtModel *model, MlrtSettings settings, int device, int region) {
    int64_t bytes = model->devices[device].region_bytes[region];
    switch (region) {
    case MLRT_REGION_DERIVED: return prepares(model, settings) ? bytes : 0;
    case MLRT_REGION_OPTIMIZER: return settings.trains ? bytes : 0;
    case MLRT_REGION_GRADIENTS: return settings.accumulates ? bytes : 0;
    case MLRT_REGION_CONTROL: return MAX(bytes, (int64_t)sizeof(MlrtControl));
    case MLRT_REGION_FAULTS: return MAX(bytes, model->fault_site_count * (int64_t)sizeof(int64_t));
    case MLRT_REGION_SCRATCH: return scratch_bytes(model, settings, device);
    default: return bytes;
    }
}

/* A parameter and its moments lie at equal offsets, so regions start at different cache sets. */
static char *allocate_host_region(MlrtEngine *engine, int region, int64_t bytes) {
    MlrtArena *arena = is_shared(region) ? &engine->shared->arena : &engine->arena;
    int64_t stagger = region * (4 * MLRT_KIB + MLRT_ALIGNMENT);
    char *pages = mlrt_allocate_pages(arena, stagger + mlrt_round_up(bytes, MLRT_ALIGNMENT));
    return pages ? pages + stagger : NULL;
}

static char *allocate_gpu_region(MlrtEngine *engine, int device, int region, int64_t bytes) {
    const MlrtGpuBackend *backend = engine->model->gpu;
    char *memory = backend->allocate(engine->frame.gpu, device, bytes);
    if (region != MLRT_REGION_SCRATCH && region != MLRT_REGION_INPUTS)
        backend->clear(engine->frame.gpu, device, memory, bytes);
    return memory;
}

static void allocate_regions(MlrtEngine *engine, int device, bool is_clone) {
    for (int region = 0; region < MLRT_REGION_COUNT && !engine->error->failed; region++) {
        int64_t bytes = mlrt_region_bytes(engine->model, engine->settings, device, region);
        if (bytes == 0 || (is_clone && is_shared(region)))
            continue;
        engine->frame.regions[device][region] =
            device == MLRT_CPU ? allocate_host_region(engine, region, bytes)
                               : allocate_gpu_region(engine, device, region, bytes);
    }
    const MlrtDevice *plan = &engine->model->devices[device];
    mlrt_write(engine, device, MLRT_REGION_CONSTANTS, 0, plan->constants,
               plan->region_bytes[MLRT_REGION_CONSTANTS]);
}

void mlrt_clear_overrides(MlrtEngine *engine) {
    for (int64_t i = 0; i < mlrt_override_count(engine->model); i++)
        engine->overrides[i] = -1;
}

static bool allocate_slots(MlrtEngine *engine) {
    const MlrtModel *model = engine->model;
    int64_t scalars = 1, outputs = 1;
    MLRT_EACH_ENTRY (entry, model) {
        scalars = MAX(scalars, mlrt_scalar_count(entry));
        outputs = MAX(outputs, entry->output_count);
    }
    int64_t overrides = mlrt_override_count(model);
    int64_t words = overrides + scalars + model->size_slot_count +
                    engine->device_count * model->fault_site_count;
    int64_t bytes = mlrt_round_up((int64_t)sizeof(MlrtControl) + 8 * words, MLRT_ALIGNMENT);
    engine->call_memory =
        model->gpu ? model->gpu->allocate_pinned(engine->frame.gpu, bytes * engine->slot_count)
                   : mlrt_allocate(&engine->arena, engine->slot_count, bytes);
    engine->overrides = mlrt_allocate(&engine->arena, overrides, sizeof(double));
    engine->frame.outputs = mlrt_allocate(&engine->arena, outputs, sizeof(void *));
    if (!engine->call_memory || !engine->overrides || !engine->frame.outputs)
        return false;
    mlrt_clear_overrides(engine);
    memset(engine->call_memory, 0, bytes * engine->slot_count);
    for (int slot = 0; slot < engine->slot_count; slot++) {
        MlrtCall *call = &engine->calls[slot];
        call->control = (MlrtControl *)(engine->call_memory + slot * bytes);
        call->scalars = (double *)(call->control + 1) + overrides;
        call->sizes = (int64_t *)(call->scalars + scalars);
        call->faults = call->sizes + model->size_slot_count;
    }
    return true;
}

static bool create_shared(MlrtEngine *engine) {
    MlrtArena arena = {.error = engine->error};
    MlrtShared *shared = mlrt_allocate(&arena, 1, sizeof *shared);
    MlrtGlobalState *states = mlrt_allocate(&arena, engine->model->global_count, sizeof *states);
    bool *is_packed = mlrt_allocate(&arena, engine->model->global_count, sizeof *is_packed);
    if (!shared || !states || !is_packed) {
        mlrt_arena_free(&arena);
        return false;
    }
    *shared = (MlrtShared){.users = 1, .is_packed = is_packed, .states = states, .arena = arena};
    for (int64_t i = 0; i < engine->model->global_count; i++)
        is_packed[i] = engine->model->globals[i].packing && !engine->settings.trains;
    /* Clones that infer without a pause must not keep new weights out for ever. */
    pthread_rwlockattr_t attributes;
    pthread_rwlockattr_init(&attributes);
    pthread_rwlockattr_setkind_np(&attributes, PTHREAD_RWLOCK_PREFER_WRITER_NONRECURSIVE_NP);
    pthread_rwlock_init(&shared->lock, &attributes);
    pthread_rwlockattr_destroy(&attributes);
    engine->shared = shared;
    return true;
}

/* Threads beyond the CPUs would only take turns. So they cut the work, but are not started. */
static bool start_pool(MlrtEngine *engine) {
    int cpus = mlrt_cpu_count(), *threads = &engine->settings.threads;
    *threads = MIN(*threads > 0 ? *threads : cpus, MLRT_MAX_THREADS);
    engine->frame.busy_tasks = mlrt_busy_tasks(*threads);
    engine->pool =
        mlrt_pool_create(&engine->arena, MIN(*threads, cpus), engine->model->task_scratch_bytes);
    return engine->pool != NULL;
}

static void share_weights(MlrtEngine *engine, const MlrtEngine *original) {
    engine->shared = original->shared;
    atomic_fetch_add(&engine->shared->users, 1);
    for (int device = 0; device < MLRT_MAX_DEVICES; device++)
        for (int region = 0; region < MLRT_REGION_COUNT; region++)
            if (is_shared(region))
                engine->frame.regions[device][region] = original->frame.regions[device][region];
}

static bool start(MlrtEngine *engine, const MlrtEngine *original) {
    const MlrtModel *model = engine->model;
    if (model->gpu)
        engine->frame.gpu = model->gpu->open(model, engine->settings.place, engine->error);
    if (engine->error->failed)
        return false;
    if (original)
        share_weights(engine, original);
    else if (!create_shared(engine))
        return false;
    for (int device = 0; device < MLRT_MAX_DEVICES; device++) {
        if (device != MLRT_CPU && !model->devices[device].is_used)
            continue;
        engine->devices[engine->device_count++] = device;
        allocate_regions(engine, device, original != NULL);
    }
    engine->chunk = mlrt_allocate_pages(&engine->arena, MLRT_CHUNK_BYTES);
    if (engine->error->failed || !allocate_slots(engine))
        return false;
    if (model->gpu && !mlrt_uploads_create(engine))
        return false;
    return start_pool(engine);
}

MlrtEngine *mlrt_engine_create(const MlrtModel *model, MlrtSettings settings,
                               const MlrtEngine *original, MlrtError *error) {
    if (!mlrt_check_processor(model, error))
        return NULL;
    MlrtArena arena = {.error = error};
    MlrtEngine *engine = mlrt_allocate(&arena, 1, sizeof *engine);
    if (!engine)
        return NULL;
    *engine = (MlrtEngine){
        .model = model,
        .settings = settings,
        .error = error,
        .control = {.seed = (int64_t)settings.seed, .lr_scale = 1, .gradient_scale = 1},
        .frame.engine = engine,
        .poisons = secure_getenv("MLOWER_POISON") != NULL,
        .slot_count = model->gpu && settings.runs_ahead && !model->debugs ? MLRT_SLOTS : 1,
        .arena = arena,
    };
    if (start(engine, original))
        return engine;
    mlrt_engine_destroy(engine);
    return NULL;
}

static void release_gpus(MlrtEngine *engine, bool owns_weights) {
    const MlrtGpuBackend *backend = engine->model->gpu;
    MlrtGpu *gpu = engine->frame.gpu;
    for (int device = 1; device < MLRT_MAX_DEVICES; device++)
        for (int region = 0; region < MLRT_REGION_COUNT; region++)
            if (engine->frame.regions[device][region] && (owns_weights || !is_shared(region)))
                backend->release(gpu, device, engine->frame.regions[device][region]);
    mlrt_uploads_destroy(engine);
    if (engine->call_memory)
        backend->release_pinned(gpu, engine->call_memory);
    backend->close(gpu);
}

void mlrt_engine_destroy(MlrtEngine *engine) {
    if (!engine)
        return;
    mlrt_pool_stop(engine->pool);
    bool owns_weights = engine->shared && atomic_fetch_sub(&engine->shared->users, 1) == 1;
    if (engine->frame.gpu)
        release_gpus(engine, owns_weights);
    if (owns_weights) {
        pthread_rwlock_destroy(&engine->shared->lock);
        MlrtArena arena = engine->shared->arena;
        mlrt_arena_free(&arena);
    }
    MlrtArena arena = engine->arena;
    mlrt_arena_free(&arena);
}

bool mlrt_read(MlrtEngine *engine, int64_t device, int64_t region, int64_t offset, void *host,
               int64_t bytes) {
    if (engine->error->failed || bytes == 0)
        return !engine->error->failed;
    const char *from = engine->frame.regions[device][region] + offset;
    if (device == MLRT_CPU)
        memcpy(host, from, bytes);
    else
        engine->model->gpu->read(engine->frame.gpu, device, host, from, bytes);
    return !engine->error->failed;
}

bool mlrt_write(MlrtEngine *engine, int64_t device, int64_t region, int64_t offset,
                const void *host, int64_t bytes) {
    if (engine->error->failed || bytes == 0)
        return !engine->error->failed;
    char *to = engine->frame.regions[device][region] + offset;
    if (device == MLRT_CPU)
        memcpy(to, host, bytes);
    else
        engine->model->gpu->write(engine->frame.gpu, device, to, host, bytes);
    if (region == MLRT_REGION_WEIGHTS)
        engine->shared->is_prepared = engine->shared->has_copies = false;
    return !engine->error->failed;
}
