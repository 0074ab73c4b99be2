/* The `main` of a built binary: it picks the command, and turns its outcome into an exit status. */
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <string.h>
#include <unistd.h>

#include "runtime/command/ranks.h"

enum { EXIT_FAILED = 1, EXIT_USAGE = 2, EXIT_SIGNAL = 128 };

void mlrt_note(const MlrtCommand *command, const char *format, ...) {
    if (!mlrt_is_leader(command) || command->is_quiet)
        return;
    MlrtError note = {0};
    va_list arguments;
    va_start(arguments, format);
    mlrt_error_vappend(&note, format, arguments);
    va_end(arguments);
    fprintf(stderr, "note: %s\n", note.message);
}

void mlrt_warn(const MlrtCommand *command, const char *message) {
    if (mlrt_is_leader(command) && !command->is_quiet)
        fprintf(stderr, "warning: %s\n", message);
}

static void warn_of_weights(const void *command, const char *message) {
    mlrt_warn(command, message);
}

bool mlrt_start_engine(MlrtCommand *command, MlrtSettings settings) {
    int threads = (int)command->arguments.threads;
    settings.threads = threads > 0 ? threads : command->default_threads;
    if (command->has_one_thread && settings.threads != 1) {
        mlrt_note(command, "this MPI was built without threads, so each rank uses one");
        settings.threads = 1;
    }
    settings.place = command->place;
    settings.link = command->link;
    settings.seed = command->arguments.seed.value;
    settings.runs_ahead = true;
    command->engine = mlrt_engine_create(command->model, settings, NULL, &command->error);
    return command->engine != NULL;
}

static bool has_weights(const MlrtCommand *command) {
    return command->arguments.weights.paths.count || command->model->embedded_weights;
}

bool mlrt_start_model(MlrtCommand *command) {
    MlrtEngine *engine = command->engine;
    MlrtWeightSources *sources = &command->arguments.weights;
    sources->has_options = true;
    sources->warn = warn_of_weights;
    sources->context = command;
    if (!mlrt_set_weights(engine, sources))
        return false;
    if (command->arguments.verb == MLRT_BENCH) {
        if (command->model->needs_weights && !has_weights(command))
            mlrt_make_initial_values(engine, MLRT_ENTRY_INIT);
    } else if (!mlrt_check_values(engine)) {
        return !has_weights(command) &&
               mlrt_error_append(&command->error, "\nhelp: give --weights W");
    }
    return mlrt_make_initial_values(engine, MLRT_ENTRY_RESET) && mlrt_start_optimizer(engine);
}

bool mlrt_start_inference(MlrtCommand *command) {
    const MlrtModel *model = command->model;
    for (int64_t i = 0; !has_weights(command) && i < model->global_count; i++)
        if (model->globals[i].kind == MLRT_PARAMETER)
            return mlrt_fail(&command->error,
                             "the model has parameters, and no weights for them\nhelp: give "
                             "--weights W, from `train --save W` or from PyTorch");
    return mlrt_start_engine(command, (MlrtSettings){.infers = true}) && mlrt_start_model(command);
}

/* The usage errors that depend on the model. */
static bool check_arguments(MlrtCommand *command) {
    const MlrtArguments *arguments = &command->arguments;
    if (!mlrt_choose_entries(command))
        return false;
    if (arguments->help)
        return true;
    const MlrtEntry *entry = mlrt_verb_entry(command, arguments->verb);
    if (entry && entry->input_count > 0 && !arguments->data.count)
        return mlrt_fail(&command->error, "`%s` needs --data", mlrt_verb_name(arguments->verb));
    if (entry && arguments->entry && entry->output_count == 0)
        return mlrt_fail(&command->error, "the entry `%s` has no outputs to write", entry->name);
    bool is_fresh_idle = arguments->weights.fresh.count && !command->model->needs_weights;
    if ((is_fresh_idle || arguments->weights.renames.count) && !has_weights(command))
        return mlrt_fail(&command->error, "--fresh and --rename need --weights");
    return true;
}

static int report_usage(const MlrtCommand *command) {
    const MlrtArguments *arguments = &command->arguments;
    if (!mlrt_is_leader(command))
        return EXIT_USAGE;
    fprintf(stderr, "error: %s\n", command->error.message);
    if (arguments->verb == MLRT_NO_VERB)
        mlrt_print_usage(stderr, command->model, arguments);
    else
        fprintf(stderr, "help: see `%s %s --help`\n", mlrt_shell_word(arguments->program).text,
                mlrt_verb_name(arguments->verb));
    return EXIT_USAGE;
}

static bool run_command(MlrtCommand *command) {
    static bool (*const commands[])(MlrtCommand *) = {
        [MLRT_TRAIN] = mlrt_train_command, [MLRT_INFER] = mlrt_infer_command,
        [MLRT_EVAL] = mlrt_eval_command,   [MLRT_BENCH] = mlrt_bench_command,
        [MLRT_INFO] = mlrt_info_command,
    };
    const MlrtArguments *arguments = &command->arguments;
    if (arguments->help || (arguments->verb != MLRT_TRAIN && arguments->verb != MLRT_BENCH)) {
        command->is_awaited = false;
        if (!mlrt_is_leader(command))
            return true;
    }
    if (arguments->help) {
        mlrt_print_help(command);
        return true;
    }
    if (arguments->verb != MLRT_INFO)
        mlrt_catch_signals();
    return commands[arguments->verb](command);
}

static int run(MlrtCommand *command, int argc, char **argv) {
    if (mlrt_parse_arguments(&command->arena, argc, argv, &command->arguments))
        check_arguments(command);
    if (!mlrt_agree(command, NULL))
        return report_usage(command);
    bool is_done = mlrt_agree_on_binary(command) && run_command(command);
    if (fflush(stdout) || ferror(stdout))
        mlrt_fail(&command->error, "cannot write the standard output: %s", strerror(errno));
    int signal = command->signal ? command->signal : mlrt_interruption();
    if (!command->error.failed)
        return is_done && !signal ? 0 : EXIT_SIGNAL + signal;
    if (command->is_awaited)
        mlrt_error_prepend(&command->error, "rank %d: ", command->place.rank);
    if (command->is_awaited || mlrt_is_leader(command))
        fprintf(stderr, "error: %s\n", command->error.message);
    return EXIT_FAILED;
}

/* Otherwise the next file to be opened would get the messages. Writes to these still fail. */
static void occupy_closed_streams(void) {
    for (int stream = STDIN_FILENO; stream <= STDERR_FILENO; stream++)
        if (fcntl(stream, F_GETFD) < 0)
            open("/dev/null", O_RDONLY);
}

int mlrt_main(const MlrtModel *model, int argc, char **argv) {
    MlrtCommand command = {.model = model, .arena.error = &command.error};
    occupy_closed_streams();
    if (!mlrt_open_ranks(&command)) {
        fprintf(stderr, "error: %s\n", command.error.message);
        mlrt_close_ranks(&command, EXIT_FAILED);
        return EXIT_FAILED;
    }
    int status = run(&command, argc, argv);
    mlrt_close_ranks(&command, status);
    mlrt_arena_free(&command.arena);
    if (status > EXIT_SIGNAL)
        mlrt_end_by_signal(status - EXIT_SIGNAL);
    return status;
}
