/* Validation during training, and what follows from it: --save-best and --patience. */
#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "runtime/command/run.h"

/* How a checkpoint names what is followed. The lowest loss, which is the default, has 0. */
static int64_t monitor_hash(const char *name, bool is_higher_better) {
    if (!strcmp(name, "loss") && !is_higher_better)
        return 0;
    uint64_t hash = is_higher_better;
    for (; *name; name++)
        hash = mlrt_hash(hash, (unsigned char)*name);
    return (int64_t)(hash | 1);
}

static bool is_asked_for(const MlrtRun *run, const char *name, bool is_higher_better) {
    const char *asked = run->arguments->monitor;
    if (!asked)
        return monitor_hash(name, is_higher_better) == run->position.validations.monitor;
    size_t length = strlen(name);
    return !strncmp(asked, name, length) &&
           (is_higher_better ? !strcmp(asked + length, ":max")
                             : !asked[length] || !strcmp(asked + length, ":min"));
}

static bool refuse_monitor(MlrtRun *run, const MlrtEntry *eval) {
    MlrtError *error = &run->command->error;
    if (run->arguments->monitor)
        mlrt_fail(error, "--monitor %s names no metric of the model", run->arguments->monitor);
    else
        mlrt_fail(error, "the model lacks the metric that says which validation is best");
    mlrt_error_append(error, "\nhelp: give --monitor NAME, or NAME:max if higher is better, of");
    for (int64_t i = 0; i < eval->output_count; i++)
        mlrt_error_append(error, "%s `%s`", i ? "," : "", eval->outputs[i].tensor.name);
    return false;
}

bool mlrt_choose_monitor(MlrtRun *run) {
    const MlrtArguments *arguments = run->arguments;
    const MlrtEntry *eval = mlrt_verb_entry(run->command, MLRT_EVAL);
    MlrtValidations *validations = &run->position.validations;
    if (!eval || !(arguments->monitor || arguments->save_best || arguments->patience > 0))
        return true;
    for (int64_t choice = 0; choice < 2 * eval->output_count; choice++) {
        run->monitored = choice / 2;
        run->is_higher_better = choice % 2;
        const char *name = eval->outputs[run->monitored].tensor.name;
        if (!is_asked_for(run, name, run->is_higher_better))
            continue;
        int64_t monitor = monitor_hash(name, run->is_higher_better);
        if (monitor != validations->monitor)
            *validations = (MlrtValidations){monitor, INFINITY, -1, -1, 0};
        return true;
    }
    return refuse_monitor(run, eval);
}

static void record(MlrtRun *run, bool is_regular) {
    const MlrtArguments *arguments = run->arguments;
    MlrtValidations *validations = &run->position.validations;
    double score = run->validation.results[run->monitored] * (run->is_higher_better ? -1 : 1);
    bool is_followed = arguments->save_best || arguments->patience > 0;
    bool is_best = is_followed && score < validations->best;
    mlrt_log_validation(&run->log, &run->validation);
    mlrt_clear_progress(&run->progress);
    fprintf(stderr, "step %" PRId64 "  validation: ", run->position.step);
    mlrt_print_results(stderr, &run->validation);
    fputs(is_best ? "  (best)\n" : "\n", stderr);
    if (is_best && arguments->save_best) {
        if (!mlrt_write_weights(run->command->engine, arguments->save_best))
            return;
        validations->best_checksum = mlrt_file_checksum(arguments->save_best);
    }
    if (is_best) {
        validations->best = score;
        validations->misses = 0;
    } else if (is_followed && is_regular && validations->step < run->position.step) {
        validations->misses++;
    }
    validations->step = run->position.step;
}

bool mlrt_validate_run(MlrtRun *run, bool is_regular) {
    MlrtCommand *command = run->command;
    if (!run->arguments->validate.count)
        return true;
    if (run->is_leader && mlrt_validate(&run->validation))
        record(run, is_regular && run->position.step > 0);
    if (command->error.failed)
        mlrt_error_prepend(&command->error, "validation after step %" PRId64 ": ",
                           run->position.step);
    mlrt_follow_leader(command, &run->position.validations, sizeof run->position.validations);
    return mlrt_agree(command, NULL);
}

bool mlrt_is_out_of_patience(const MlrtRun *run) {
    return run->arguments->patience > 0 &&
           run->position.validations.misses >= run->arguments->patience;
}
