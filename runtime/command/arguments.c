/* One table gives each option its commands, its parsing and its help. */
#include "runtime/command/arguments.h"

#include <ctype.h>
#include <errno.h>
#include <getopt.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/command/predictions.h"
#include "runtime/files/formats.h"

typedef enum { FLAG, PATH, LIST, COUNT, SCALE, SEED } Kind;

enum {
    TRAIN = 1 << MLRT_TRAIN,
    INFER = 1 << MLRT_INFER,
    EVAL = 1 << MLRT_EVAL,
    BENCH = 1 << MLRT_BENCH,
    INFO = 1 << MLRT_INFO,
    RUNNING = TRAIN | INFER | EVAL | BENCH,
    FIRST_CODE = 256, /* of the options for getopt, past every letter */
};

#define MAX_STEPS ((int64_t)1 << 40)
#define AT(member) offsetof(MlrtArguments, member)

typedef struct {
    const char *name, *value;
    int verbs;
    Kind kind;
    size_t offset;
    const char *help;
    int64_t least, most; /* of a count */
} Option;

// clang-format off
static const Option options[] = {
    {"data", "D", TRAIN | INFER | EVAL, LIST, AT(data), "the data; may be repeated", 0, 0},
    {"out", "F", INFER, PATH, AT(out), "write the outputs: .safetensors, .npy, .csv, or - for CSV", 0, 0},
    {"entry", "NAME", INFER | BENCH, PATH, AT(entry), "run one of the description's `entries` in place of forward", 0, 0},
    {"size", "NAME=N", RUNNING | INFO, LIST, AT(sizes), "set one of `sizes` that the data does not give; may be repeated", 0, 0},
    {"steps", "N", TRAIN, COUNT, AT(steps), "stop after step N, counted from the very start", 0, MAX_STEPS},
    {"steps", "N", BENCH, COUNT, AT(steps), "how many steps to time (default: 100)", 1, MAX_STEPS},
    {"epochs", "N", TRAIN, COUNT, AT(epochs), "stop after N passes over the data (default: 1)", 0, MAX_STEPS},
    {"weights", "W", RUNNING, LIST, AT(weights.paths), "safetensors, their index or a folder; may be repeated", 0, 0},
    {"fresh", "PATTERN", RUNNING, LIST, AT(weights.fresh), "keep initial values for the names that match; may be repeated", 0, 0},
    {"rename", "OLD=NEW", RUNNING, LIST, AT(weights.renames), "replace a prefix of the names in the weights; may be repeated", 0, 0},
    {"save", "W", TRAIN, PATH, AT(save), "write the weights here at the end", 0, 0},
    {"save-trainable", "W", TRAIN, PATH, AT(save_trainable), "write only the weights that training can change", 0, 0},
    {"log", "F", TRAIN, PATH, AT(log), "write one JSON line for each step", 0, 0},
    {"tensorboard", "DIR", TRAIN, PATH, AT(tensorboard), "write the log's numbers there, for TensorBoard", 0, 0},
    {"shuffle", NULL, TRAIN, FLAG, AT(shuffle), "take the rows in a new order each epoch", 0, 0},
    {"lr-scale", "X", TRAIN, SCALE, AT(lr_scale), "multiply every learning rate by X", 0, 0},
    {"accumulate", "N", TRAIN, COUNT, AT(accumulate), "average N batches into each step", 1, 1 << 20},
    {"checkpoint", "C", TRAIN, PATH, AT(checkpoint), "keep all that --resume needs here", 0, 0},
    {"resume", "C", TRAIN, PATH, AT(resume), "go on from a checkpoint", 0, 0},
    {"validate", "D", TRAIN, LIST, AT(validate), "evaluate on this data; may be repeated", 0, 0},
    {"save-best", "W", TRAIN, PATH, AT(save_best), "keep the weights of the best validation", 0, 0},
    {"patience", "N", TRAIN, COUNT, AT(patience), "stop after N validations in a row with no gain", 1, MAX_STEPS},
    {"monitor", "NAME[:max]", TRAIN, PATH, AT(monitor), "the metric for --save-best and --patience (default: the lowest loss)", 0, 0},
    {"every", "N", TRAIN, COUNT, AT(every), "steps between checkpoints and validations (default: an epoch)", 1, MAX_STEPS},
    {"infer", NULL, BENCH, FLAG, AT(infer), "time inference, not training", 0, 0},
    {"profile", NULL, BENCH, FLAG, AT(profile), "show the time by kernel, source line, module and phase", 0, 0},
    {"trace", "F", BENCH, PATH, AT(trace), "write a step's launches as a trace, for Perfetto", 0, 0},
    {"json", NULL, EVAL | INFO, FLAG, AT(json), "print JSON", 0, 0},
    {"seed", "N", RUNNING | INFO, SEED, AT(seed), "the seed of all random numbers (default: 0)", 0, 0},
    {"threads", "N", RUNNING | INFO, COUNT, AT(threads), "how many threads (default: the CPUs that the process may use)", 1, MLRT_MAX_THREADS},
    {"help", NULL, RUNNING | INFO, FLAG, AT(help), "show this", 0, 0},
};
// clang-format on

static const struct {
    const char *name, *required, *summary;
} verbs[] = {
    [MLRT_TRAIN] = {"train", " --data D", "train the model"},
    [MLRT_INFER] = {"infer", " --data D --out F", "write the model's outputs for the data"},
    [MLRT_EVAL] = {"eval", " --data D", "print the loss and the metrics"},
    [MLRT_BENCH] = {"bench", "", "time steps over synthetic batches"},
    [MLRT_INFO] = {"info", "", "show inputs, outputs, parameters, launches, devices and memory"},
};

const char *mlrt_verb_name(MlrtVerb verb) {
    return verb == MLRT_NO_VERB ? "COMMAND" : verbs[verb].name;
}

static bool has_verb(const MlrtModel *model, MlrtVerb verb) {
    return (verb != MLRT_TRAIN || mlrt_entry(model, MLRT_ENTRY_TRAIN)) &&
           (verb != MLRT_EVAL || mlrt_entry(model, MLRT_ENTRY_EVAL));
}

void mlrt_print_usage(FILE *out, const MlrtModel *model, const MlrtArguments *arguments) {
    MlrtVerb verb = arguments->verb;
    if (verb == MLRT_NO_VERB) {
        fprintf(out, "usage: %s COMMAND [OPTIONS]\n\ncommands:\n", arguments->program);
        for (int i = 0; i < MLRT_COUNT_OF(verbs); i++)
            if (has_verb(model, i))
                fprintf(out, "  %-7s %s\n", verbs[i].name, verbs[i].summary);
        fprintf(out, "\n`%s COMMAND --help` lists a command's options.\n", arguments->program);
        return;
    }
    fprintf(out, "usage: %s %s%s [OPTIONS]\n%s\n\noptions:\n", arguments->program, verbs[verb].name,
            verbs[verb].required, verbs[verb].summary);
    for (const Option *option = options; option < options + MLRT_COUNT_OF(options); option++)
        if (option->verbs & 1 << verb)
            fprintf(out, "  --%-18s %s\n",
                    mlrt_phrase("%s %s", option->name, option->value ? option->value : "").text,
                    option->help);
}

bool mlrt_parse_whole(const char *text, uint64_t *number) {
    char *end;
    errno = 0;
    *number = strtoull(text, &end, 10);
    return isdigit((unsigned char)*text) && !*end && !errno;
}

static bool set_option(MlrtArguments *arguments, const Option *option, const char *text, int argc,
                       MlrtArena *arena) {
    void *member = (char *)arguments + option->offset;
    uint64_t whole;
    char *end;
    switch (option->kind) {
    case FLAG: return *(bool *)member = true;
    case PATH:
        if (*(const char **)member)
            return mlrt_fail(arena->error, "--%s is given twice", option->name);
        *(const char **)member = text;
        return true;
    case LIST: {
        MlrtStrings *list = member;
        if (!list->items)
            list->items = mlrt_allocate(arena, argc, sizeof *list->items);
        if (list->items)
            list->items[list->count++] = text;
        return list->items != NULL;
    }
    case COUNT:
        if (!mlrt_parse_whole(text, &whole) || whole < (uint64_t)option->least ||
            whole > (uint64_t)option->most)
            return mlrt_fail(arena->error,
                             "--%s takes a whole number from %" PRId64 " to %" PRId64 ", not `%s`",
                             option->name, option->least, option->most, text);
        *(int64_t *)member = (int64_t)whole;
        return true;
    case SCALE:
        *(double *)member = strtod(text, &end);
        return (!*end && isfinite(*(double *)member) && *(double *)member >= 0) ||
               mlrt_fail(arena->error, "--%s takes a number, 0 or more, not `%s`", option->name,
                         text);
    case SEED:
        arguments->seed.is_given = true;
        return mlrt_parse_whole(text, &arguments->seed.value) ||
               mlrt_fail(arena->error, "--seed takes a whole number below 2^64, not `%s`", text);
    }
    return false;
}

static bool reject_option(MlrtVerb verb, const char *word, MlrtError *error) {
    size_t length = strcspn(word, "=");
    mlrt_fail(error, "`%s` has no option %.*s", verbs[verb].name, (int)length, word);
    for (const Option *option = options; option < options + MLRT_COUNT_OF(options); option++)
        if (length == strlen(option->name) + 2 && !strncmp(word + 2, option->name, length - 2))
            return mlrt_error_append(error, "; it is an option of `%s`",
                                     verbs[__builtin_ctz(option->verbs)].name);
    const char *joiner = "; write it in full, as";
    for (const Option *option = options; option < options + MLRT_COUNT_OF(options); option++)
        if (option->verbs & 1 << verb && length > 2 &&
            !strncmp(word + 2, option->name, length - 2)) {
            mlrt_error_append(error, "%s --%s", joiner, option->name);
            joiner = " or";
        }
    return false;
}

/* `argv[0]` is the command. */
static bool parse_options(MlrtArena *arena, int argc, char **argv, MlrtArguments *arguments) {
    struct option known[MLRT_COUNT_OF(options) + 1] = {0}, *next = known;
    for (int i = 0; i < MLRT_COUNT_OF(options); i++)
        if (options[i].verbs & 1 << arguments->verb)
            *next++ =
                (struct option){options[i].name, options[i].value ? required_argument : no_argument,
                                NULL, FIRST_CODE + i};
    optind = 0;
    for (int code, at = 1; (code = getopt_long(argc, argv, "+:h", known, NULL)) != -1;
         at = optind) {
        if (code == 'h') {
            arguments->help = true;
            continue;
        }
        if (code == '?' && optopt < FIRST_CODE)
            return reject_option(arguments->verb, argv[at], arena->error);
        const Option *option = &options[(code < FIRST_CODE ? optopt : code) - FIRST_CODE];
        /* getopt takes any unique prefix, which a new option could make ambiguous. */
        if (strcspn(argv[at] + 2, "=") != strlen(option->name))
            return reject_option(arguments->verb, argv[at], arena->error);
        if (code == '?')
            return mlrt_fail(arena->error, "--%s takes no value", option->name);
        /* `--save --shuffle` is a mistake, not a file's name. */
        if (code == ':' || (option->value && !*optarg) ||
            (optarg == argv[at + 1] && optarg && !strncmp(optarg, "--", 2)))
            return mlrt_fail(arena->error, "--%s needs a value", option->name);
        if (!set_option(arguments, option, optarg, argc, arena))
            return false;
    }
    return optind == argc || mlrt_fail(arena->error, "unexpected argument `%s`", argv[optind]);
}

static bool check_output_names(const MlrtArguments *arguments, MlrtError *error) {
    const struct {
        const char *option, *path, *formats;
    } outputs[] = {
        {"--out", arguments->out, MLRT_PREDICTION_FORMATS},
        {"--save", arguments->save, ".safetensors"},
        {"--save-trainable", arguments->save_trainable, ".safetensors"},
        {"--save-best", arguments->save_best, ".safetensors"},
    };
    for (int i = 0; i < MLRT_COUNT_OF(outputs); i++)
        if (outputs[i].path &&
            !mlrt_check_output_name(outputs[i].option, outputs[i].path, outputs[i].formats, error))
            return false;
    return true;
}

static bool check_combination(const MlrtArguments *arguments, MlrtError *error) {
    if (arguments->steps >= 0 && arguments->epochs >= 0)
        return mlrt_fail(error, "give --steps or --epochs, not both");
    const char *follower = arguments->save_best      ? "--save-best"
                           : arguments->patience > 0 ? "--patience"
                           : arguments->monitor      ? "--monitor"
                                                     : NULL;
    if (follower && !arguments->validate.count)
        return mlrt_fail(error, "%s needs --validate", follower);
    if (arguments->verb == MLRT_INFER && !arguments->out)
        return mlrt_fail(error, "`infer` needs --out");
    const MlrtStrings *renames = &arguments->weights.renames;
    for (int i = 0; i < renames->count; i++)
        if (!strchr(renames->items[i], '='))
            return mlrt_fail(error, "--rename takes OLD=NEW, not `%s`", renames->items[i]);
    return check_output_names(arguments, error);
}

bool mlrt_parse_arguments(MlrtArena *arena, int argc, char **argv, MlrtArguments *arguments) {
    *arguments = (MlrtArguments){.program = argc ? argv[0] : "model",
                                 .steps = -1,
                                 .epochs = -1,
                                 .accumulate = -1,
                                 .every = -1,
                                 .patience = -1,
                                 .threads = -1,
                                 .lr_scale = -1};
    const char *word = argc > 1 ? argv[1] : "";
    while (arguments->verb < MLRT_NO_VERB && strcmp(verbs[arguments->verb].name, word) != 0)
        arguments->verb++;
    if (arguments->verb != MLRT_NO_VERB)
        return parse_options(arena, argc - 1, argv + 1, arguments) &&
               (arguments->help || check_combination(arguments, arena->error));
    arguments->help = !strcmp(word, "--help") || !strcmp(word, "-h");
    if (argc > 1 && !arguments->help)
        return mlrt_fail(arena->error, "`%s` is not a command", word);
    return arguments->help || mlrt_fail(arena->error, "a command is missing");
}
