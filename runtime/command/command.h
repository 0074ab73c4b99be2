/* What the commands of a built binary share. Unlike the rest of the runtime, they print. */
#pragma once

#include "runtime/checkpoint.h"
#include "runtime/command/arguments.h"

typedef struct {
    const MlrtModel *model;
    MlrtArguments arguments;
    MlrtSizes sizes;                            /* the usual ones, or those of --size */
    uint64_t given_sizes;                       /* the latter */
    const MlrtEntry *entries[MLRT_NO_VERB + 1]; /* see `mlrt_verb_entry` */
    MlrtError error;
    MlrtArena arena;
    MlrtEngine *engine; /* NULL until the command starts it */
    MlrtPlace place;
    MlrtLink *link;      /* NULL unless the model is distributed */
    int default_threads; /* 0: one for each CPU */
    bool has_one_thread; /* MPI allows no more */
    bool is_quiet;       /* it repeats work whose notes and warnings were printed */
    bool is_awaited;     /* other ranks may wait for this one */
    int signal;          /* the one that the ranks have agreed to stop for, or 0 */
} MlrtCommand;

/* Each returns false on a failure, which is in `error`, or on a signal. */
bool mlrt_train_command(MlrtCommand *command);
bool mlrt_infer_command(MlrtCommand *command);
bool mlrt_eval_command(MlrtCommand *command);
bool mlrt_bench_command(MlrtCommand *command);
bool mlrt_info_command(MlrtCommand *command);
void mlrt_print_help(const MlrtCommand *command);

/* The entry point that takes this command's data, at `sizes`; or NULL. */
static inline const MlrtEntry *mlrt_verb_entry(const MlrtCommand *command, MlrtVerb verb) {
    return command->entries[verb];
}

/* Sets `sizes` and `entries` from the arguments. A failure is one of usage. */
bool mlrt_choose_entries(MlrtCommand *command);
/* Takes the sizes that a resumed run was given, unless the arguments give others. */
bool mlrt_keep_sizes(MlrtCommand *command, uint64_t kept, const MlrtSizes *sizes);
/* Whether it is `train`, or `bench` of training. */
bool mlrt_trains(const MlrtCommand *command);

/* Creates the engine, with the threads and the seed of the arguments. */
bool mlrt_start_engine(MlrtCommand *command, MlrtSettings settings);
/* Gives the engine the weights that the arguments name, and its first state. */
bool mlrt_start_model(MlrtCommand *command);
/* Both of those, for `infer` and `eval`, which refuse to run with initial values. */
bool mlrt_start_inference(MlrtCommand *command);

/* Of several ranks, the leader alone prints these. */
void mlrt_note(const MlrtCommand *command, const char *format, ...) MLRT_PRINTF_LIKE(2, 3);
void mlrt_warn(const MlrtCommand *command, const char *message);

/* From then on Ctrl-C and its kin only ask to stop, and the command looks between steps. */
void mlrt_catch_signals(void);
/* For a command that has work to save: a write to a closed pipe fails, and raises no SIGPIPE. */
void mlrt_survive_closed_pipes(void);
/* Like the standard streams, the log must not block a command that was asked to stop. -1: none. */
void mlrt_set_log_descriptor(int descriptor);
/* The signal that asked, or 0. */
int mlrt_interruption(void);
/* Ends the process as that signal would have, so that a shell sees it, and stops its loop. */
void mlrt_end_by_signal(int number);
