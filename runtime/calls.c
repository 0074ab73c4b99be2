/*
 * Calls of entry points. A call is submitted, and its loss and fault words are collected from its
 * slot: at once on the CPU, and a few calls later on a GPU, whose queue then never runs dry.
 */
#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "runtime/engine.h"
#include "runtime/gauges.h"
#include "runtime/globals.h"
#include "runtime/machine.h"
#include "runtime/uploads.h"

void mlrt_run_jobs(MlrtFrame *frame, const MlrtJob *jobs, int64_t job_count) {
    MlrtEngine *engine = frame->engine;
    if (engine->error->failed)
        return;
    if (engine->settings.link)
        engine->model->transport->advance_sums(engine->settings.link);
    if (!engine->profile) {
        mlrt_pool_run(engine->pool, jobs, job_count);
        return;
    }
    for (const MlrtJob *job = jobs; job < jobs + job_count; job++) {
        double start = mlrt_now();
        mlrt_pool_run(engine->pool, job, 1);
        engine->profile[job->launch] += mlrt_now() - start;
        engine->profile_tasks[job->launch] = job->task_count;
    }
}

int64_t mlrt_task_count(int64_t points, int64_t points_per_task, int64_t most) {
    int64_t tasks = 1;
    while (tasks < most && points >= 2 * points_per_task * tasks)
        tasks *= 2;
    return MIN(tasks, most);
}

static MlrtCall *running_call(MlrtEngine *engine) {
    return &engine->calls[(engine->submitted - 1) % engine->slot_count];
}

/* After a size check has failed, the other ranks still wait for this one's part of each sum. */
void mlrt_all_reduce(MlrtFrame *frame, int64_t launch, int64_t device, void *data, int64_t count,
                     int64_t dtype) {
    MlrtEngine *engine = frame->engine;
    if (device != MLRT_CPU) {
        engine->model->gpu->start_sum(frame->gpu, launch, data, count, dtype);
    } else if (engine->settings.place.count > 1 &&
               (!engine->error->failed || running_call(engine)->failed_check)) {
        engine->model->transport->start_sum(engine->settings.link, data, count, dtype == MLRT_F64);
        if (engine->profile)
            mlrt_await(frame, launch, device);
    }
}

void mlrt_await(MlrtFrame *frame, int64_t launch, int64_t device) {
    MlrtEngine *engine = frame->engine;
    if (device != MLRT_CPU) {
        engine->model->gpu->finish_sums(frame->gpu);
        return;
    }
    double start = mlrt_now();
    engine->model->transport->finish_sums(engine->settings.link);
    if (engine->profile)
        engine->profile[launch] += mlrt_now() - start;
}

void mlrt_profile(MlrtEngine *engine, double *seconds) {
    engine->profile = seconds;
    if (engine->model->gpu)
        engine->model->gpu->profile(engine->frame.gpu, seconds);
}

static void prepare(MlrtEngine *engine) {
    double *profile = engine->profile; /* its launches are those of another entry point */
    if (profile)
        mlrt_profile(engine, NULL);
    const MlrtEntry *entry = mlrt_entry(engine->model, MLRT_ENTRY_PREPARE);
    if (mlrt_pack_weights(engine) && entry)
        entry->driver(&engine->frame);
    if (profile)
        mlrt_profile(engine, profile);
    engine->shared->is_prepared = engine->shared->has_copies = !engine->error->failed;
}

static void send_control(MlrtEngine *engine, const MlrtCall *call) {
    int64_t override_bytes = mlrt_override_count(engine->model) * (int64_t)sizeof(double);
    int64_t bytes = (int64_t)sizeof(MlrtControl) + override_bytes;
    *call->control = engine->control;
    memcpy(call->control + 1, engine->overrides, override_bytes);
    memcpy(engine->frame.regions[MLRT_CPU][MLRT_REGION_CONTROL], call->control, bytes);
    for (int i = 1; i < engine->device_count; i++) {
        int device = engine->devices[i];
        engine->model->gpu->upload(engine->frame.gpu, device,
                                   engine->frame.regions[device][MLRT_REGION_CONTROL],
                                   (const char *)call->control, bytes);
    }
}

/* Copies from a region into a slot: now from the CPU, and in its turn from a GPU. */
static void fetch(MlrtEngine *engine, void *to, int64_t device, int region, int64_t offset,
                  int64_t bytes) {
    const char *from = engine->frame.regions[device][region] + offset;
    if (device == MLRT_CPU)
        memcpy(to, from, bytes);
    else
        engine->model->gpu->download(engine->frame.gpu, device, to, from, bytes);
}

static void fetch_results(MlrtEngine *engine, const MlrtCall *call) {
    const MlrtEntry *entry = call->entry;
    double *scalars = call->scalars;
    for (int64_t i = 0; entry->flags & MLRT_GIVES_SCALARS && i < entry->output_count; i++) {
        const MlrtOutput *output = &entry->outputs[i];
        fetch(engine, scalars, output->device, MLRT_REGION_SCRATCH, output->offset,
              mlrt_tensor_bytes(&output->tensor));
        scalars += mlrt_element_count(&output->tensor);
    }
    int64_t sites = engine->model->fault_site_count;
    for (int i = 0; sites > 0 && i < engine->device_count; i++)
        fetch(engine, call->faults + i * sites, engine->devices[i], MLRT_REGION_FAULTS, 0,
              sites * (int64_t)sizeof(int64_t));
}

static void poison_scratch(MlrtEngine *engine, const MlrtEntry *entry) {
    for (int i = 0; i < engine->device_count; i++) {
        int device = engine->devices[i];
        char *scratch = engine->frame.regions[device][MLRT_REGION_SCRATCH];
        int64_t bytes = entry->scratch_bytes[device];
        if (bytes > 0 && device == MLRT_CPU)
            memset(scratch, 0xff, bytes);
        else if (bytes > 0)
            engine->model->gpu->fill(engine->frame.gpu, device, scratch, 0xff, bytes);
    }
}

void mlrt_submit(MlrtEngine *engine, const MlrtEntry *entry, const void *const *inputs) {
    int slot = (int)(engine->submitted++ % engine->slot_count);
    MlrtCall *call = &engine->calls[slot];
    call->entry = entry;
    call->failed_check = NULL;
    for (int64_t i = 0; i < engine->model->size_name_count; i++)
        call->sizes[i] = engine->sizes ? engine->sizes->values[i] : entry->ranges[i].usual;
    engine->frame.sizes = call->sizes;
    send_control(engine, call);
    if (engine->uploads)
        mlrt_upload_inputs(engine, entry, inputs, slot);
    if (engine->error->failed)
        return;
    engine->frame.inputs = inputs;
    MlrtFloatMode mode = mlrt_enter_float_mode();
    if (entry->flags & MLRT_INFERS
            ? !engine->shared->is_prepared
            : entry->flags & MLRT_USES_DERIVED && !engine->shared->has_copies)
        prepare(engine);
    if (entry->kind == MLRT_ENTRY_INIT ||
        (entry->flags & MLRT_TRAINS && entry->kind != MLRT_ENTRY_RATES))
        mlrt_unpack_weights(engine, entry->kind != MLRT_ENTRY_INIT);
    if (engine->poisons)
        poison_scratch(engine, entry);
    entry->driver(&engine->frame);
    mlrt_restore_float_mode(mode);
    /* It is reported as a fault is, when its call is collected. */
    if (call->failed_check)
        engine->error->failed = false;
    if (entry->flags & MLRT_WRITES_WEIGHTS) {
        engine->shared->is_prepared = false;
        engine->shared->has_copies &= (entry->flags & MLRT_TRAINS) != 0;
    }
    fetch_results(engine, call);
    if (engine->model->gpu)
        engine->model->gpu->mark(engine->frame.gpu, slot);
}

/* The first fault word that is set, by site and then by device; -1 if there is none. */
static int64_t first_fault(const MlrtEngine *engine, const MlrtCall *call) {
    int64_t sites = engine->model->fault_site_count;
    for (int64_t site = 0; site < sites; site++)
        for (int i = 0; i < engine->device_count; i++)
            if (call->faults[i * sites + site])
                return i * sites + site;
    return -1;
}

static const MlrtFaultSite *site_of(const MlrtEngine *engine, int64_t word) {
    return &engine->model->fault_sites[word % engine->model->fault_site_count];
}

bool mlrt_has_fault(const MlrtEngine *engine, const MlrtCall *call) {
    return call->is_not_finite || first_fault(engine, call) >= 0 || call->failed_check;
}

int64_t mlrt_faulty_index(const MlrtEngine *engine, const MlrtCall *call) {
    int64_t word = first_fault(engine, call);
    return word < 0 || site_of(engine, word)->message ? 0 : call->faults[word];
}

static void clear_faults(MlrtEngine *engine) {
    int64_t bytes = engine->model->fault_site_count * (int64_t)sizeof(int64_t);
    memset(engine->frame.regions[MLRT_CPU][MLRT_REGION_FAULTS], 0, bytes);
    for (int i = 1; i < engine->device_count; i++) {
        int device = engine->devices[i];
        engine->model->gpu->clear(engine->frame.gpu, device,
                                  engine->frame.regions[device][MLRT_REGION_FAULTS], bytes);
    }
}

bool mlrt_append_source_line(MlrtEngine *engine, const MlrtSourceLine *where) {
    if (where->line == 0)
        return false;
    return mlrt_error_append(engine->error, "\nnote: %s:%" PRId64 ":%" PRId64 "%s: %.400s",
                             engine->model->source_file, where->line, where->column, where->origin,
                             where->text);
}

static void report_check(MlrtEngine *engine, const MlrtSizeCheck *check, const int64_t *sizes) {
    mlrt_fail(engine->error, "%s", check->message);
    if (check->compares)
        mlrt_error_append(engine->error, ", and has %" PRId64 " and %" PRId64,
                          mlrt_dim(check->left, sizes), mlrt_dim(check->right, sizes));
    mlrt_append_source_line(engine, &check->where);
}

/* The failure keeps the rest of the call from running. */
void mlrt_check_sizes(MlrtFrame *frame, const MlrtSizeCheck *checks, int64_t count) {
    MlrtEngine *engine = frame->engine;
    for (int64_t i = 0; i < count && !engine->error->failed; i++) {
        if (mlrt_dim(checks[i].holds, frame->sizes))
            continue;
        report_check(engine, &checks[i], frame->sizes);
        /* A GPU's sums are skipped with its segments, so the ranks are then out of step. */
        if (!engine->model->gpu || engine->settings.place.count <= 1)
            running_call(engine)->failed_check = &checks[i];
    }
}

const MlrtCall *mlrt_collect(MlrtEngine *engine) {
    int slot = (int)(engine->collected++ % engine->slot_count);
    MlrtCall *call = &engine->calls[slot];
    if (engine->model->gpu)
        engine->model->gpu->wait(engine->frame.gpu, slot);
    int64_t word = engine->error->failed ? -1 : first_fault(engine, call);
    if (word >= 0)
        clear_faults(engine);
    const MlrtGauges *gauges = engine->error->failed ? NULL : call->entry->gauges;
    call->is_not_finite = gauges && !mlrt_check_gauges(engine, gauges);
    if (word >= 0 && !call->is_not_finite) {
        const MlrtFaultSite *site = site_of(engine, word);
        if (site->message)
            mlrt_fail(engine->error, "%s", site->message);
        else
            mlrt_fail(engine->error,
                      "index %" PRId64 " is out of the range [%" PRId64 ", %" PRId64 ")",
                      call->faults[word], mlrt_dim(site->low, call->sizes),
                      mlrt_dim(site->high, call->sizes));
        mlrt_append_source_line(engine, &site->where);
    } else if (call->failed_check && !engine->error->failed) {
        report_check(engine, call->failed_check, call->sizes);
    }
    return call;
}

const MlrtCall *mlrt_call(MlrtEngine *engine, const MlrtEntry *entry, const void *const *inputs) {
    if (engine->error->failed)
        return NULL;
    mlrt_submit(engine, entry, inputs);
    const MlrtCall *call = mlrt_collect(engine);
    return engine->error->failed ? NULL : call;
}

bool mlrt_check_loss(MlrtEngine *engine, double loss) {
    if (isfinite(loss) || engine->error->failed)
        return !engine->error->failed;
    mlrt_fail(engine->error, "the loss is not finite: %g", isnan(loss) ? NAN : loss);
    mlrt_append_source_line(engine, &engine->model->loss_line);
    return mlrt_suggest_debugging(engine);
}

bool mlrt_make_initial_values(MlrtEngine *engine, MlrtEntryKind kind) {
    const MlrtEntry *entry = mlrt_entry(engine->model, kind);
    if (entry) {
        MlrtControl control = engine->control;
        engine->control = (MlrtControl){.seed = control.seed, .lr_scale = 1, .gradient_scale = 1};
        MlrtArena arena = {.error = engine->error};
        char **scratch = &engine->frame.regions[MLRT_CPU][MLRT_REGION_SCRATCH], *usual = *scratch;
        if (mlrt_has_own_scratch(entry, MLRT_CPU))
            *scratch = mlrt_allocate_pages(&arena, entry->scratch_bytes[MLRT_CPU]);
        mlrt_call(engine, entry, NULL);
        *scratch = usual;
        mlrt_arena_free(&arena);
        engine->control = control;
    }
    return !engine->error->failed;
}

bool mlrt_start_optimizer(MlrtEngine *engine) {
    if (!engine->has_optimizer_state && engine->settings.trains)
        engine->has_optimizer_state = mlrt_make_initial_values(engine, MLRT_ENTRY_INIT_OPTIMIZER);
    return !engine->error->failed;
}
