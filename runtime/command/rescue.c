/*
 * Checkpoints, and saving the last good step of a run that stops early.
 *
 * After a bad batch the engine does not hold that step: a GPU has run ahead, other ranks have
 * updated, or the step before gave a finite loss and a NaN gradient. But a run repeats bit for bit.
 * So it starts again from its newest checkpoint, and stops one step earlier. To keep that short, a
 * run that only saves weights writes a checkpoint beside them from time to time.
 */
#include <inttypes.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "runtime/command/run.h"
#include "runtime/files/output.h"

/* The least time between those checkpoints, in seconds and in the times that one takes. */
enum { PAUSE_SECONDS = 60, PAUSE_WRITES = 100 };
/* --checkpoint, then NAME.checkpoint beside the output NAME, then that in the working folder. */
enum { PLACES = 3 };

/* The output after which a rescue is named. NULL if the run is to leave nothing. */
static const char *main_output(const MlrtArguments *arguments) {
    const char *outputs[] = {arguments->save, arguments->save_trainable, arguments->save_best,
                             arguments->checkpoint};
    struct stat status;
    for (int i = 0; i < MLRT_COUNT_OF(outputs); i++)
        if (outputs[i] && (stat(outputs[i], &status) || !S_ISCHR(status.st_mode)))
            return outputs[i];
    return NULL;
}

static void list_places(MlrtRun *run, const char *places[PLACES]) {
    const char *output = main_output(run->arguments), *slash = strrchr(output, '/');
    MlrtArena *arena = &run->command->arena;
    places[0] = run->arguments->checkpoint;
    places[1] = mlrt_arena_printf(arena, "%s.checkpoint", output);
    places[2] = slash ? mlrt_arena_printf(arena, "%s.checkpoint", slash + 1) : NULL;
}

static bool is_own(const MlrtRun *run, const char *path) {
    return path == run->arguments->checkpoint ||
           (run->checkpoint && mlrt_is_same_file(run->checkpoint, path));
}

/* The first of the places that takes it. If none does, the failure is that of the first. */
static int write_somewhere(MlrtRun *run, const char *const *places, int count,
                           const MlrtRankValue *others) {
    MlrtError *error = &run->command->error, first = {0};
    /* A checkpoint is never ahead of its log on the disk. */
    mlrt_sync_log(&run->log);
    for (int i = 0; i < count; i++) {
        if (!places[i])
            continue;
        if ((is_own(run, places[i]) || mlrt_keep_earlier(run, places[i])) &&
            mlrt_write_checkpoint(run->command->engine, places[i], &run->position, others))
            return i;
        if (!first.failed)
            first = *error;
        error->failed = false;
    }
    *error = first;
    return -1;
}

static bool write_checkpoint(MlrtRun *run, const char *const *places, int count) {
    MlrtCommand *command = run->command;
    MlrtArena arena = {.error = &command->error};
    MlrtRankValue *others;
    int place = -1;
    bool is_gathered = mlrt_gather_private(command, &arena, &others);
    if (is_gathered && run->is_leader && !command->error.failed)
        place = write_somewhere(run, places, count, others);
    mlrt_arena_free(&arena);
    if (!is_gathered || !mlrt_agree(command, NULL))
        return false;
    mlrt_follow_leader(command, &place, sizeof place);
    run->checkpoint = places[place];
    run->checkpoint_step = run->position.step;
    return true;
}

static bool write_rescue(MlrtRun *run) {
    const char *places[PLACES];
    list_places(run, places);
    return write_checkpoint(run, places, PLACES);
}

static bool check_parameters(MlrtRun *run) {
    if (run->is_leader && !mlrt_check_not_spoiled(run->command->engine))
        mlrt_error_prepend(&run->command->error, "step %" PRId64 ": ", run->position.step);
    return mlrt_agree(run->command, NULL);
}

bool mlrt_checkpoint_run(MlrtRun *run) {
    return check_parameters(run) && write_checkpoint(run, &run->arguments->checkpoint, 1);
}

bool mlrt_prepare_rescue(MlrtRun *run) {
    if (run->arguments->checkpoint)
        return true;
    double start = mlrt_now();
    if (run->rescue_time == 0)
        run->rescue_time = start + PAUSE_SECONDS;
    bool is_due = start >= run->rescue_time && main_output(run->arguments);
    mlrt_follow_leader(run->command, &is_due, sizeof is_due);
    if (!is_due)
        return true;
    if (!mlrt_collect_steps(run) || !check_parameters(run))
        return false;
    /* Nobody asked for this file, so the run goes on without it. */
    if (!write_rescue(run))
        mlrt_suspend_failure(run->command);
    double end = mlrt_now();
    run->rescue_time = end + MAX(PAUSE_SECONDS, PAUSE_WRITES * (end - start));
    return true;
}

void mlrt_forget_rescue(MlrtRun *run) {
    const char *resumed = run->arguments->resume;
    if (run->is_leader && run->checkpoint && !run->arguments->checkpoint &&
        !(resumed && mlrt_is_same_file(resumed, run->checkpoint)))
        unlink(run->checkpoint);
}

static bool are_parameters_sound(MlrtRun *run) {
    bool are_sound = check_parameters(run);
    if (!are_sound)
        mlrt_suspend_failure(run->command);
    return are_sound;
}

/* Repeats the steps from the newest checkpoint up to this one, or until a signal comes. */
static bool replay(MlrtRun *run, int64_t step) {
    run->command->is_quiet = true;
    bool is_good = mlrt_restart_run(run);
    while (is_good && run->position.step < step && !run->command->signal)
        is_good = mlrt_submit_step(run);
    is_good = is_good && mlrt_collect_steps(run);
    run->command->is_quiet = false;
    return is_good;
}

/* The parameters are nearly always sound one or two steps before the bad one. If not, it bisects.
 */
static void go_back(MlrtRun *run) {
    int64_t last_good = run->good_steps, bad = last_good + 1;
    if (bad - run->checkpoint_step > 1 && mlrt_now() - run->progress.start_time > 1)
        mlrt_note(run->command,
                  "step %" PRId64 " has failed; repeating the steps after %" PRId64
                  " to save the last good one",
                  bad, run->checkpoint_step);
    double last_loss = run->position.loss;
    for (int tries = 0; bad - run->checkpoint_step > 1 && !run->command->signal; tries++) {
        int64_t step = tries < 2 ? bad - 1 : bad - (bad - run->checkpoint_step) / 2;
        if (!replay(run, step))
            return;
        if (run->position.step == last_good && run->position.loss != last_loss) {
            mlrt_fail(&run->command->error, "they did not repeat; have the run's files changed?");
            return;
        }
        if (!are_parameters_sound(run))
            bad = run->position.step;
        else if (!write_rescue(run))
            return;
    }
}

static void save_last_good_step(MlrtRun *run) {
    const char *asked = run->arguments->checkpoint;
    if (!run->has_bad_step) {
        if (run->position.step > run->checkpoint_step && are_parameters_sound(run))
            write_rescue(run);
        return;
    }
    /* A run that diverges must not write over the checkpoint from before. */
    bool keeps_asked = asked && run->checkpoint && mlrt_is_same_file(asked, run->checkpoint);
    mlrt_follow_leader(run->command, &keeps_asked, sizeof keeps_asked);
    if (!keeps_asked)
        go_back(run);
}

void mlrt_rescue_run(MlrtRun *run) {
    MlrtCommand *command = run->command;
    int64_t stopped_at = run->position.step;
    if (run->is_broken && command->place.count > 1)
        return;
    MlrtError cause = mlrt_suspend_failure(command);
    bool saves = !run->is_broken && main_output(run->arguments);
    mlrt_follow_leader(command, &saves, sizeof saves);
    if (saves)
        save_last_good_step(run);
    if (command->error.failed && cause.failed)
        mlrt_error_append(&cause, "\nnote: the last steps could not be saved: %.*s",
                          (int)strcspn(command->error.message, "\n"), command->error.message);
    if (cause.failed)
        command->error = cause;
    command->is_awaited &= run->is_broken;

    if (command->error.failed && run->checkpoint)
        mlrt_error_append(&command->error,
                          "\nhelp: to go on from step %" PRId64 ", add --resume %s",
                          run->checkpoint_step, mlrt_shell_word(run->checkpoint).text);
    else if (run->checkpoint)
        mlrt_note(command, "interrupted after step %" PRId64 "; to go on, add --resume %s",
                  run->checkpoint_step, mlrt_shell_word(run->checkpoint).text);
    else if (!command->error.failed)
        mlrt_note(command, "interrupted after step %" PRId64, stopped_at);
}
