/* `bench`: the time of a step, over synthetic batches. */
#include <inttypes.h>
#include <math.h>

#include "runtime/command/profile.h"
#include "runtime/command/progress.h"
#include "runtime/command/ranks.h"
#include "runtime/command/sources.h"
#include "runtime/files/array.h"
#include "runtime/files/output.h"
#include "runtime/uploads.h"

enum { BATCHES = 8, DEFAULT_STEPS = 100, BLOCK = 1024 };
/* A GPU captures its graphs in the second step, and uploads them with their first launch. */
enum { UNTIMED_GPU_STEPS = 3 };

typedef struct {
    MlrtCommand *command;
    const MlrtEntry *entry;
    const void **inputs; /* of one batch after another */
    int64_t batches;
    int64_t first_bad_step; /* whose loss was not finite, or 0 */
} Bench;

/* Without a range, integers are 0 or 1, and floats have the mean and variance of a normal. */
static void make_up_block(const MlrtInput *input, uint64_t key, int64_t first, double *numbers) {
    char kind = mlrt_types[input->tensor.dtype].kind;
    bool is_whole = kind != 'f' && kind != 'c';
    double low = input->has_range ? input->low : is_whole ? 0 : -sqrt(3);
    double high = input->has_range ? input->high : is_whole ? 2 : sqrt(3);
    for (int i = 0; i < BLOCK; i++) {
        double unit = (double)(int64_t)(mlrt_hash(key, (uint64_t)(first + i)) >> 11) * 0x1p-53;
        numbers[i] = is_whole ? floor(low + unit * (high - low)) : low + unit * (high - low);
    }
}

static bool make_up_input(Bench *bench, int64_t index) {
    MlrtCommand *command = bench->command;
    const MlrtInput *input = &bench->entry->inputs[index];
    int64_t bytes = mlrt_tensor_bytes(&input->tensor);
    int64_t dtype = input->tensor.dtype == MLRT_C64 ? MLRT_F32 : input->tensor.dtype;
    int64_t width = mlrt_types[dtype].bytes, count = bench->batches * bytes / width;
    char *data = mlrt_allocate_pages(&command->arena, bench->batches * bytes);
    double numbers[BLOCK];
    MlrtArray block = {.tensor = {.name = input->tensor.name, .dtype = MLRT_F64},
                       .path = "the synthetic data",
                       .data = (const char *)numbers};
    uint64_t key = mlrt_hash(command->arguments.seed.value, (uint64_t)index);
    for (int64_t first = 0; first < count && !command->error.failed; first += BLOCK) {
        make_up_block(input, key, first, numbers);
        mlrt_array_read(&block, 0, MIN(BLOCK, count - first), dtype, data + first * width,
                        &command->error);
    }
    if (command->error.failed)
        return false;
    for (int64_t batch = 0; batch < bench->batches; batch++)
        bench->inputs[batch * bench->entry->input_count + index] = data + batch * bytes;
    return mlrt_keep_resident(command->engine, bench->entry, index, data, bench->batches * bytes);
}

static bool collect(Bench *bench) {
    MlrtEngine *engine = bench->command->engine;
    const MlrtCall *call = mlrt_collect(engine);
    if (engine->error->failed) {
        if (mlrt_has_fault(engine, call))
            mlrt_error_append(engine->error,
                              "\nhelp: an input's `range` bounds its synthetic data");
        return mlrt_error_prepend(engine->error, "step %" PRId64 ": ", call->control->step + 1);
    }
    if (call->entry->flags & MLRT_RUNS_BACKWARD && !isfinite(call->scalars[0]) &&
        !bench->first_bad_step)
        bench->first_bad_step = call->control->step + 1;
    return true;
}

/* Runs the steps from `first` up to `end`, and gives the time of each. */
static bool run_steps(Bench *bench, int64_t first, int64_t end, double *seconds) {
    MlrtEngine *engine = bench->command->engine;
    const MlrtPlace *place = &bench->command->place;
    double start = mlrt_now();
    for (int64_t step = first; step < end; step++) {
        engine->control.step = step;
        engine->control.batch = step * place->count + place->rank;
        engine->control.epoch = step / BATCHES;
        mlrt_submit(engine, bench->entry,
                    bench->inputs + step % bench->batches * bench->entry->input_count);
        if ((mlrt_is_full(engine) && !collect(bench)) || mlrt_interruption())
            return false;
    }
    while (mlrt_has_pending(engine))
        if (!collect(bench))
            return false;
    *seconds = (mlrt_now() - start) / (double)MAX(end - first, 1);
    return true;
}

/* The compiler counts FLOPs and bytes at the usual sizes. At others, they would mislead. */
static bool forget_wrong_counts(MlrtCommand *command, MlrtEntry *entry) {
    const MlrtModel *model = command->model;
    bool is_usual = true;
    for (int64_t i = 0; i < model->size_name_count; i++)
        is_usual &=
            mlrt_is_listed(model, i) || entry->ranges[i].usual == model->size_ranges[i].usual;
    if (is_usual)
        return true;
    mlrt_note(command, "FLOPs and bytes are counted only at the usual sizes, and show as 0");
    MlrtLaunch *launches = mlrt_allocate(&command->arena, entry->launch_count, sizeof *launches);
    for (int64_t i = 0; launches && i < entry->launch_count; i++) {
        launches[i] = entry->launches[i];
        launches[i].flops = launches[i].bytes = 0;
    }
    entry->launches = launches;
    return launches != NULL;
}

static bool profile(Bench *bench, int64_t steps) {
    MlrtCommand *command = bench->command;
    double *seconds = mlrt_allocate(&command->arena, bench->entry->launch_count, sizeof *seconds);
    double each;
    int64_t *tasks = mlrt_allocate(&command->arena, bench->entry->launch_count, sizeof *tasks);
    if (!seconds || !tasks)
        return false;
    command->engine->profile_tasks = tasks;
    mlrt_profile(command->engine, seconds);
    bool is_done = run_steps(bench, 0, steps, &each);
    mlrt_profile(command->engine, NULL);
    if (!is_done || !mlrt_is_leader(command))
        return is_done;
    for (int64_t i = 0; i < bench->entry->launch_count; i++)
        seconds[i] /= (double)steps;
    const MlrtArguments *arguments = &command->arguments;
    MlrtEntry entry = *bench->entry;
    MlrtProfile taken = {&entry, seconds, tasks};
    return forget_wrong_counts(command, &entry) &&
           (!arguments->profile || mlrt_print_profile(command, &taken)) &&
           (!arguments->trace || mlrt_write_trace(command, &taken, arguments->trace));
}

static bool check_trace(MlrtCommand *command) {
    const char *path = command->arguments.trace;
    return !path || !mlrt_is_leader(command) ||
           (mlrt_check_not_weights(command, "--trace", path) &&
            mlrt_output_check(path, 0, &command->error));
}

static void start(Bench *bench, bool trains, int64_t steps) {
    MlrtCommand *command = bench->command;
    bench->inputs =
        mlrt_allocate(&command->arena, BATCHES * bench->entry->input_count, sizeof(void *));
    if (!bench->inputs ||
        !mlrt_start_engine(command, (MlrtSettings){.trains = trains, .infers = !trains}) ||
        !mlrt_start_model(command))
        return;
    command->engine->control.total_steps = steps;
    command->engine->control.gradient_scale = 1.0 / command->place.count;
    for (int64_t i = 0; i < bench->entry->input_count && make_up_input(bench, i); i++)
        continue;
}

static void print_times(const MlrtCommand *command, int64_t steps, double first, double later) {
    int threads = command->engine->settings.threads, ranks = command->place.count;
    printf("%s: %" PRId64 " step%s on %s%d thread%s: the first took %s",
           command->engine->settings.trains ? "train" : "infer", steps, mlrt_plural(steps, "s"),
           ranks > 1 ? mlrt_phrase("%d ranks of ", ranks).text : "", threads,
           mlrt_plural(threads, "s"), mlrt_seconds_phrase(first).text);
    if (steps > 1)
        printf(", then %s a step, %.1f steps/s", mlrt_seconds_phrase(later).text, 1 / later);
    putchar('\n');
}

static void print_graphs(const MlrtCommand *command) {
    MlrtGraphReport graphs = command->model->gpu->report_graphs(command->engine->frame.gpu);
    printf("CUDA graphs: %" PRId64 " launch%s%s%s\n", graphs.launches,
           mlrt_plural(graphs.launches, "es"), graphs.why_lost ? "; graphs were lost: " : "",
           graphs.why_lost ? graphs.why_lost : "");
}

bool mlrt_bench_command(MlrtCommand *command) {
    const MlrtModel *model = command->model;
    const MlrtArguments *arguments = &command->arguments;
    bool trains = mlrt_trains(command);
    int64_t steps = arguments->steps > 0 ? arguments->steps : DEFAULT_STEPS;
    Bench bench = {.command = command,
                   .entry = mlrt_verb_entry(command, trains ? MLRT_TRAIN : MLRT_INFER),
                   .batches = MIN(steps, BATCHES)};
    bool profiles = arguments->profile || arguments->trace;
    const int64_t plan[] = {steps, trains, profiles};
    MlrtFact fact;
    mlrt_start_fact(&fact, "its options");
    MLRT_CHECKSUM_VALUE(&fact.checksum, plan);
    MLRT_CHECKSUM_VALUE(&fact.checksum, command->sizes);
    if (check_trace(command))
        start(&bench, trains, steps);
    /* The first step is timed apart, since it also touches new memory. */
    double first, later;
    int64_t untimed = model->gpu && steps > UNTIMED_GPU_STEPS ? UNTIMED_GPU_STEPS : 1;
    if (!mlrt_agree_on(command, &fact) || !mlrt_join_ranks(command) ||
        !run_steps(&bench, 0, 1, &first) || !run_steps(&bench, 1, untimed, &later) ||
        !run_steps(&bench, untimed, steps, &later))
        return false;
    if (mlrt_is_leader(command))
        print_times(command, steps, first, later);
    if (mlrt_is_leader(command) && model->gpu)
        print_graphs(command);
    if (bench.first_bad_step)
        mlrt_note(command, "the loss on the synthetic data was not finite at step %" PRId64,
                  bench.first_bad_step);
    return !profiles || profile(&bench, steps);
}
