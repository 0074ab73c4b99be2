#include "runtime/command/ranks.h"

#include <stdlib.h>
#include <string.h>

#include "runtime/cpus.h"

/* The CPUs that the ranks on this machine have between them, shared out. */
static int share_of_cpus(const MlrtCommand *command) {
    MlrtCpuSet cpus = mlrt_affinity();
    command->model->transport->unite_locally(command->link, &cpus, sizeof cpus);
    int together = mlrt_within_quota(MAX(mlrt_count_cpus(&cpus), mlrt_cpu_count()));
    return MAX(MIN(together / command->place.local_count, mlrt_cpu_count()), 1);
}

/* The variable in which a launcher says that it has started several processes, or NULL. */
static const char *find_launcher(void) {
    /* Slurm comes last, since `mpirun` may be started within one of its steps. */
    static const char *const sizes[] = {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE",
                                        "SLURM_STEP_NUM_TASKS"};
    for (int i = 0; i < MLRT_COUNT_OF(sizes); i++) {
        const char *size = getenv(sizes[i]);
        if (size)
            return strtol(size, NULL, 10) > 1 ? sizes[i] : NULL;
    }
    return NULL;
}

bool mlrt_open_ranks(MlrtCommand *command) {
    command->place = MLRT_ALONE;
    if (!command->model->transport)
        return true;
    const char *launcher = find_launcher();
    command->link = command->model->transport->open(&command->place, &command->has_one_thread);
    command->default_threads = share_of_cpus(command);
    command->is_awaited = command->place.count > 1;
    return !launcher || command->place.count > 1 ||
           mlrt_fail(&command->error,
                     "%s says that several ranks were started, but MPI finds only this one, which "
                     "would train alone\nhelp: use the `mpirun` of the MPI that built the model; "
                     "with `srun`, give --mpi=pmix or another that `srun --mpi=list` shows",
                     launcher);
}

void mlrt_close_ranks(MlrtCommand *command, int status) {
    if (command->is_awaited && status != 0)
        command->model->transport->abort(status);
    /* Before MPI goes, since NCCL leaves its group here. */
    mlrt_engine_destroy(command->engine);
    if (command->link)
        command->model->transport->close(command->link);
}

/* Gives the leader the message of the first rank that has failed. */
static void share_failure(MlrtCommand *command, int first, bool is_of_all) {
    MlrtError error = command->error;
    command->model->transport->broadcast(&error, sizeof error, first);
    if (!is_of_all)
        mlrt_error_prepend(&error, "rank %d: ", first);
    command->error = error;
}

/* A minimum is the negated maximum of the negated values. */
static void merge_extremes(const MlrtTransport *transport, MlrtScalars *scalars) {
    int count = 0;
    MlrtScalar *end = scalars->items + scalars->count;
    for (const MlrtScalar *scalar = scalars->items; scalar < end; scalar++)
        if (scalar->output->merge != MLRT_MERGE_MEAN)
            scalars->exchanged[count++] =
                scalar->output->merge == MLRT_MERGE_MIN ? -scalar->value : scalar->value;
    if (count)
        transport->combine(scalars->exchanged, count, MLRT_GREATEST);
    const double *next = scalars->exchanged;
    for (MlrtScalar *scalar = scalars->items; scalar < end; scalar++)
        if (scalar->output->merge != MLRT_MERGE_MEAN)
            scalar->value = scalar->output->merge == MLRT_MERGE_MIN ? -*next++ : *next++;
}

/* Sums `own` over the ranks, and merges the scalars, with one message for both. */
static void merge(const MlrtTransport *transport, double own[MLRT_SPARE_SCALARS],
                  MlrtScalars *scalars) {
    if (!scalars) {
        transport->combine(own, MLRT_SPARE_SCALARS, MLRT_SUM);
        return;
    }
    double *sums = scalars->exchanged;
    for (int64_t i = 0; i < scalars->count; i++)
        sums[i] = scalars->items[i].value;
    memcpy(sums + scalars->count, own, MLRT_SPARE_SCALARS * sizeof *own);
    transport->combine(sums, (int)scalars->count + MLRT_SPARE_SCALARS, MLRT_SUM);
    memcpy(own, sums + scalars->count, MLRT_SPARE_SCALARS * sizeof *own);
    for (int64_t i = 0; i < scalars->count; i++)
        if (scalars->items[i].output->merge == MLRT_MERGE_MEAN)
            scalars->items[i].value = sums[i];
    merge_extremes(transport, scalars);
}

bool mlrt_agree(MlrtCommand *command, MlrtScalars *scalars) {
    int count = command->place.count, signal = mlrt_interruption();
    bool has_failed = command->error.failed;
    if (count == 1) {
        command->signal = signal;
        return !has_failed;
    }
    const MlrtTransport *transport = command->model->transport;
    double totals[MLRT_SPARE_SCALARS] = {has_failed, signal};
    merge(transport, totals, scalars);
    if (totals[0] == 0 && totals[1] == 0)
        return true;
    double greatest[] = {has_failed ? count - command->place.rank : 0, signal};
    transport->combine(greatest, MLRT_COUNT_OF(greatest), MLRT_GREATEST);
    command->signal = (int)greatest[1];
    if (totals[0] == 0)
        return true;
    share_failure(command, count - (int)greatest[0], totals[0] == count);
    command->is_awaited = false;
    return false;
}

MlrtError mlrt_suspend_failure(MlrtCommand *command) {
    MlrtError failure = command->error;
    command->error.failed = false;
    command->is_awaited = command->place.count > 1;
    return failure;
}

bool mlrt_resume_failure(MlrtCommand *command, const MlrtError *failure) {
    command->error = *failure;
    command->is_awaited = false;
    return false;
}

void mlrt_follow_leader(MlrtCommand *command, void *data, int bytes) {
    if (command->place.count > 1)
        command->model->transport->broadcast(data, bytes, 0);
}

void mlrt_start_fact(MlrtFact *fact, const char *what) {
    fact->what = what;
    mlrt_checksum_start(&fact->checksum);
}

bool mlrt_agree_on(MlrtCommand *command, const MlrtFact *fact) {
    if (!mlrt_agree(command, NULL) || command->place.count == 1)
        return !command->error.failed;
    uint32_t leaders = fact->checksum.value;
    command->model->transport->broadcast(&leaders, sizeof leaders, 0);
    if (leaders != fact->checksum.value)
        mlrt_fail(&command->error, "it differs from rank 0 in %s", fact->what);
    return mlrt_agree(command, NULL);
}

bool mlrt_agree_on_binary(MlrtCommand *command) {
    if (command->place.count == 1)
        return !command->error.failed;
    MlrtArena arena = {.error = &command->error};
    MlrtFile binary;
    MlrtFact fact;
    mlrt_start_fact(&fact, "its binary or its command");
    MLRT_CHECKSUM_VALUE(&fact.checksum, command->arguments.verb);
    MLRT_CHECKSUM_VALUE(&fact.checksum, command->arguments.help);
    if (mlrt_map_file(&arena, "/proc/self/exe", &binary))
        mlrt_checksum_add(&fact.checksum, binary.data, binary.bytes);
    mlrt_arena_free(&arena);
    return mlrt_agree_on(command, &fact);
}

static bool agree_on_parameters(MlrtCommand *command) {
    MlrtFact fact;
    mlrt_start_fact(&fact, "its parameters: all ranks need the same weights and seed");
    if (command->place.count > 1)
        mlrt_checksum_parameters(command->engine, &fact.checksum);
    return mlrt_agree_on(command, &fact);
}

bool mlrt_join_ranks(MlrtCommand *command) {
    const MlrtModel *model = command->model;
    if (!mlrt_agree(command, NULL) || !model->transport || !command->engine->settings.trains)
        return !command->error.failed;
    if (!agree_on_parameters(command) || !model->gpu)
        return !command->error.failed;
    MlrtGpu *gpu = command->engine->frame.gpu;
    MlrtGroupId id = {0};
    model->gpu->prepare_group(gpu, mlrt_is_leader(command) ? &id : NULL);
    if (!mlrt_agree(command, NULL))
        return false;
    model->transport->broadcast(&id, sizeof id, 0);
    model->gpu->join_group(gpu, &id, command->place.rank, command->place.count);
    return mlrt_agree(command, NULL);
}

/* Puts this rank's private globals one after another in `packed`, if given. Returns their bytes. */
static int64_t pack_private(MlrtEngine *engine, char *packed) {
    const MlrtModel *model = engine->model;
    int64_t total = 0;
    for (const MlrtGlobal *global = model->globals; global < model->globals + model->global_count;
         global++) {
        int64_t bytes = mlrt_is_private(global) ? mlrt_tensor_bytes(&global->tensor) : 0;
        if (packed)
            mlrt_read(engine, global->device, global->region, global->offset, packed + total,
                      bytes);
        total += bytes;
    }
    return total;
}

static void keep_differences(const MlrtModel *model, MlrtArena *arena, int rank, const char *own,
                             const char *other, MlrtRankValue **values) {
    int64_t at = 0;
    for (const MlrtGlobal *global = model->globals; global < model->globals + model->global_count;
         global++) {
        int64_t bytes = mlrt_is_private(global) ? mlrt_tensor_bytes(&global->tensor) : 0;
        MlrtRankValue *value = memcmp(own + at, other + at, bytes) != 0
                                   ? mlrt_allocate(arena, 1, sizeof *value + bytes)
                                   : NULL;
        if (value) {
            *value = (MlrtRankValue){*values, global, rank};
            memcpy(value->data, other + at, bytes);
            *values = value;
        }
        at += bytes;
    }
}

bool mlrt_gather_private(MlrtCommand *command, MlrtArena *arena, MlrtRankValue **values) {
    *values = NULL;
    if (command->place.count == 1)
        return !command->error.failed;
    const MlrtTransport *transport = command->model->transport;
    int64_t bytes = pack_private(command->engine, NULL);
    char *own = mlrt_allocate(arena, 2, bytes);
    pack_private(command->engine, own);
    if (!mlrt_agree(command, NULL))
        return false;
    if (!mlrt_is_leader(command))
        transport->pass_to_leader(command->link, own, bytes, command->place.rank);
    for (int rank = 1; mlrt_is_leader(command) && rank < command->place.count; rank++) {
        transport->pass_to_leader(command->link, own + bytes, bytes, rank);
        keep_differences(command->model, arena, rank, own, own + bytes, values);
    }
    return true;
}
