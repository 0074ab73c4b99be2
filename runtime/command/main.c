/* The `main` of a built binary: it picks the command, and turns its outcome into an exit status. */
#include <errno.h>
#include <stdarg.h>
#include <string.h>

#include "runtime/command/command.h"

enum { EXIT_FAILED = 1, EXIT_USAGE = 2, EXIT_SIGNAL = 128 };

void mlrt_note(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fputs("note: ", stderr);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    va_end(arguments);
}

void mlrt_warn(const char *message) {
    fprintf(stderr, "warning: %s\n", message);
}

bool mlrt_start_engine(MlrtCommand *command, MlrtSettings settings) {
    settings.threads = (int)MAX(command->arguments.threads, 0);
    settings.seed = command->arguments.seed.value;
    settings.runs_ahead = true;
    command->engine = mlrt_engine_create(command->model, settings, NULL, &command->error);
    return command->engine != NULL;
}

bool mlrt_start_model(MlrtCommand *command) {
    MlrtEngine *engine = command->engine;
    command->arguments.weights.warn = mlrt_warn;
    if (!mlrt_set_weights(engine, &command->arguments.weights))
        return false;
    if (command->arguments.verb != MLRT_BENCH && !mlrt_check_values(engine))
        return false;
    return mlrt_make_first_values(engine, &command->model->reset) && mlrt_start_optimizer(engine);
}

static bool has_weights(const MlrtCommand *command) {
    return command->arguments.weights.paths.count || command->model->embedded_weights;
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
    const MlrtModel *model = command->model;
    const MlrtEntry *entry = arguments->verb == MLRT_TRAIN   ? &model->train
                             : arguments->verb == MLRT_INFER ? &model->sizes->infer
                             : arguments->verb == MLRT_EVAL  ? &model->sizes->eval
                                                             : NULL;
    if (entry && entry->input_count > 0 && !arguments->data.count)
        return mlrt_fail(&command->error, "`%s` needs --data", mlrt_verb_name(arguments->verb));
    if ((arguments->weights.fresh.count || arguments->weights.renames.count) &&
        !has_weights(command))
        return mlrt_fail(&command->error, "--fresh and --rename need --weights");
    return true;
}

static int report_usage(const MlrtCommand *command) {
    const MlrtArguments *arguments = &command->arguments;
    fprintf(stderr, "error: %s\n", command->error.message);
    if (arguments->verb == MLRT_NO_VERB)
        mlrt_print_usage(stderr, arguments);
    else
        fprintf(stderr, "help: see `%s %s --help`\n", arguments->program,
                mlrt_verb_name(arguments->verb));
    return EXIT_USAGE;
}

static int run(MlrtCommand *command, int argc, char **argv) {
    static bool (*const commands[])(MlrtCommand *) = {
        [MLRT_TRAIN] = mlrt_train_command, [MLRT_INFER] = mlrt_infer_command,
        [MLRT_EVAL] = mlrt_eval_command,   [MLRT_BENCH] = mlrt_bench_command,
        [MLRT_INFO] = mlrt_info_command,
    };
    if (!mlrt_parse_arguments(&command->arena, argc, argv, &command->arguments) ||
        (!command->arguments.help && !check_arguments(command)))
        return report_usage(command);
    bool is_done = true;
    if (command->arguments.help) {
        mlrt_print_help(command);
    } else {
        if (command->arguments.verb != MLRT_INFO)
            mlrt_catch_signals();
        is_done = commands[command->arguments.verb](command);
    }
    if (fflush(stdout) || ferror(stdout))
        mlrt_fail(&command->error, "cannot write the standard output: %s", strerror(errno));
    if (command->error.failed) {
        fprintf(stderr, "error: %s\n", command->error.message);
        return EXIT_FAILED;
    }
    return is_done ? 0 : EXIT_SIGNAL + mlrt_interruption();
}

int mlrt_main(const MlrtModel *model, int argc, char **argv) {
    MlrtCommand command = {.model = model, .arena.error = &command.error};
    int status = run(&command, argc, argv);
    mlrt_engine_destroy(command.engine);
    mlrt_arena_free(&command.arena);
    return status;
}
