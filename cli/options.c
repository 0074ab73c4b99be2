/* The options of all commands, in one table: reading them, and printing their help. */
#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cli/cli.h"

typedef enum {
    OPTION_OUTPUT,
    OPTION_EMIT,
    OPTION_EMBED,
    OPTION_DEPFILE,
    OPTION_JSON,
    OPTION_AFTER,
    OPTION_FORMAT,
    OPTION_PASSES,
    OPTION_DEVICE,
    OPTION_SET,
    OPTION_PRECISION,
    OPTION_TRANSFERS,
    OPTION_CPU,
    OPTION_ARCH,
    OPTION_DISTRIBUTED,
    OPTION_WERROR,
    OPTION_ALLOW,
    OPTION_DIAGNOSTICS,
    OPTION_COUNT
} Option;

/* A value with bars lists all choices, in the order of their enum, and the default first. */
static const struct {
    OptionGroup group;
    const char *name, *value, *help;
} options[OPTION_COUNT] = {
    [OPTION_OUTPUT] = {GROUP_BUILD, "output", "PATH", "where to write; NAME.o gets an object file"},
    [OPTION_EMIT] = {GROUP_BUILD, "emit", "exe|lib|shared",
                     "a program, or a library and its header"},
    [OPTION_EMBED] = {GROUP_BUILD, "embed", "WEIGHTS", "put this safetensors file inside"},
    [OPTION_DEPFILE] = {GROUP_BUILD, "depfile", "FILE",
                        "write what the output depends on, for Make"},
    [OPTION_JSON] = {GROUP_EXPLAIN, "json", NULL, "print JSON in place of a table"},
    [OPTION_AFTER] = {GROUP_DUMP, "after", "PASS", "a pass, `" FRONTEND_STAGE "` or `all`"},
    [OPTION_FORMAT] = {GROUP_DUMP, "format", "ir|dot|llvm|asm|cuda|ptx", "what to print"},
    [OPTION_PASSES] = {GROUP_OPT, "passes", "A,B", "the passes to run; `mlower passes` lists them"},
    [OPTION_DEVICE] = {GROUP_COMPILE, "device", "DEVICE", "the home device: cpu, cuda or cuda:N"},
    [OPTION_SET] = {GROUP_COMPILE, "set", "NAME=VALUE", "replace a const; may be repeated"},
    [OPTION_PRECISION] = {GROUP_COMPILE | GROUP_OPT, "precision", "fp32|tf32|bf16",
                          "of a GPU's matmuls"},
    [OPTION_TRANSFERS] = {GROUP_COMPILE | GROUP_OPT, "transfers", "error|insert",
                          "where two devices meet"},
    [OPTION_CPU] = {GROUP_COMPILE, "cpu", "NAME", "such as x86-64-v3; default: this machine's"},
    [OPTION_ARCH] = {GROUP_COMPILE, "arch", "sm_80,sm_90", "the GPUs to compile for"},
    [OPTION_DISTRIBUTED] = {GROUP_COMPILE, "distributed", NULL,
                            "train on several ranks, under `mpirun`"},
    [OPTION_WERROR] = {GROUP_COMPILE, "werror", NULL, "treat warnings as errors"},
    [OPTION_ALLOW] = {GROUP_COMPILE, "allow", "CODE", "lift a warning, or loss-broadcast"},
    [OPTION_DIAGNOSTICS] = {GROUP_COMPILE, "diagnostics", "text|json", "json goes to stdout"},
};

/* What getopt_long returns: an operand, or an Option moved clear of the letters. */
enum { FOUND_OPERAND = 1, FOUND_OPTION = 256 };

void usage_error(const Request *request, const NearMiss *near, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fprintf(stderr, "mlower: error: %s\n", arena_vprintf(request->ctx->arena, format, arguments));
    va_end(arguments);
    if (near && near->best)
        fprintf(stderr, "help: did you mean `%s`?\n", near->best);
    else if (request->command)
        fprintf(stderr, "help: see `mlower %s --help`\n", request->command->name);
    else
        fprintf(stderr, "help: see `mlower --help`\n");
}

void print_options(Text *out, unsigned groups) {
    for (Option i = 0; i < OPTION_COUNT; i++) {
        if (!(options[i].group & groups))
            continue;
        const char *usage = arena_printf(out->arena, "%s--%s %s", i == OPTION_OUTPUT ? "-o, " : "",
                                         options[i].name, options[i].value ? options[i].value : "");
        text_printf(out, "  %-34s %s\n", usage, options[i].help);
    }
}

/* Leaves out empty items. */
static Strings split(Arena *arena, const char *list, const char *separator) {
    Strings items = {0};
    char *rest = arena_printf(arena, "%s", list);
    for (char *item; (item = strsep(&rest, separator));)
        if (*item)
            VEC_PUSH(arena, items, item);
    return items;
}

static bool read_choice(Request *request, Option option, const char *value, int *choice) {
    Strings choices = split(request->ctx->arena, options[option].value, "|");
    NearMiss near = {.word = value};
    for (*choice = 0; *choice < choices.count; ++*choice) {
        if (strcmp(value, choices.items[*choice]) == 0)
            return true;
        near_miss_offer(&near, choices.items[*choice]);
    }
    usage_error(request, &near, "`--%s` takes %s, not `%s`", options[option].name,
                options[option].value, value);
    return false;
}

static const Pass *find_pass(Request *request, const char *name) {
    const Pass *pass = pass_named(name);
    if (pass)
        return pass;
    NearMiss near = {.word = name};
    for (int i = 0; i < pass_count(); i++)
        near_miss_offer(&near, pass_at(i)->name);
    usage_error(request, &near, "there is no pass `%s`; `mlower passes` lists them", name);
    return NULL;
}

static bool read_after(Request *request, const char *value) {
    request->after = value;
    return strcmp(value, "all") == 0 || strcmp(value, FRONTEND_STAGE) == 0 ||
           find_pass(request, value);
}

static bool read_passes(Request *request, const char *value) {
    Strings names = split(request->ctx->arena, value, ",");
    VEC_EACH (name, names) {
        const Pass *pass = find_pass(request, *name);
        if (!pass)
            return false;
        VEC_PUSH(request->ctx->arena, request->chosen_passes, pass);
    }
    return true;
}

static bool read_device(Request *request, const char *value) {
    Device device;
    request->frontend.device = value;
    if (device_from_name(value, DEVICE_CPU, &device))
        return true;
    usage_error(request, NULL, "`--device` takes cpu, cuda or cuda:N with N below %d, not `%s`",
                MAX_GPUS, value);
    return false;
}

static bool read_setting(Request *request, const char *value) {
    VEC_PUSH(request->ctx->arena, request->frontend.settings, value);
    if (*value != '=' && strchr(value, '='))
        return true;
    usage_error(request, NULL, "`--set` takes NAME=VALUE, not `%s`", value);
    return false;
}

static bool read_architectures(Request *request, const char *value) {
    Strings names = split(request->ctx->arena, value, ",");
    VEC_EACH (name, names)
        VEC_PUSH(request->ctx->arena, request->cuda.architectures, *name);
    return true;
}

static bool read_allowed(Request *request, const char *value) {
    Code code;
    if (code_from_name(value, &code)) {
        request->ctx->allowed[code] = true;
        return true;
    }
    NearMiss near = {.word = value};
    for (code = 0; code < CODE_COUNT; code++)
        near_miss_offer(&near, code_name(code));
    usage_error(request, &near, "there is no diagnostic `%s` to allow", value);
    return false;
}

static bool read_option(Request *request, Option option, const char *value) {
    if (value && !*value && option != OPTION_PASSES) {
        usage_error(request, NULL, "the value of `--%s` is empty", options[option].name);
        return false;
    }
    int choice = 0;
    if (value && strchr(options[option].value, '|') &&
        !read_choice(request, option, value, &choice))
        return false;
    switch (option) {
    case OPTION_OUTPUT: request->output = value; break;
    case OPTION_EMIT:
        request->emit = choice;
        request->passes.is_library = choice != EMIT_EXE;
        break;
    case OPTION_EMBED: request->weights = value; break;
    case OPTION_DEPFILE: request->depfile = value; break;
    case OPTION_JSON: request->as_json = true; break;
    case OPTION_AFTER: return read_after(request, value);
    case OPTION_FORMAT: request->format = choice; break;
    case OPTION_PASSES: return read_passes(request, value);
    case OPTION_DEVICE: return read_device(request, value);
    case OPTION_SET: return read_setting(request, value);
    case OPTION_PRECISION:
        request->passes.precision = request->cuda.precision = choice;
        request->frontend.uses_tensor_cores = choice != PRECISION_FP32;
        break;
    case OPTION_TRANSFERS: request->passes.insert_transfers = choice; break;
    case OPTION_CPU: request->cpu = value; break;
    case OPTION_ARCH: return read_architectures(request, value);
    case OPTION_DISTRIBUTED: request->frontend.is_distributed = true; break;
    case OPTION_WERROR: request->ctx->warnings_are_errors = true; break;
    case OPTION_ALLOW: return read_allowed(request, value);
    case OPTION_DIAGNOSTICS: request->json_diagnostics = choice; break;
    case OPTION_COUNT: break;
    }
    return true;
}

static void report_unknown(Request *request, const char *word) {
    Arena *arena = request->ctx->arena;
    const Command *command = request->command;
    NearMiss near = {.word = arena_string(arena, word, strcspn(word, "="))};
    near_miss_offer(&near, "--help");
    for (Option i = 0; i < OPTION_COUNT; i++) {
        const char *flag = arena_printf(arena, "--%s", options[i].name);
        if (!(options[i].group & command->groups))
            continue;
        if (strcmp(flag, near.word) == 0) {
            usage_error(request, NULL, "`%s` takes no value", flag);
            return;
        }
        near_miss_offer(&near, flag);
    }
    usage_error(request, &near, "`mlower %s` has no option `%s`%s", command->name, near.word,
                command->most_operands == PASSES_ON ? "; the binary's options follow COMMAND" : "");
}

/* An abbreviation would stop working the day that another option began the same way. */
static bool is_abbreviated(const char *word, Option option) {
    return word[1] == '-' && strcspn(word + 2, "=") != strlen(options[option].name);
}

static bool check_request(Request *request) {
    const Command *command = request->command;
    int count = request->operands.count;
    if (count < command->least_operands) {
        usage_error(request, NULL, "too few arguments: the usage is `mlower %s %s`", command->name,
                    command->synopsis);
        return false;
    }
    if (command->most_operands != PASSES_ON && count > command->most_operands) {
        usage_error(request, NULL, "unexpected argument `%s`",
                    request->operands.items[command->most_operands]);
        return false;
    }
    if (request->after && request->format != FORMAT_IR && request->format != FORMAT_DOT) {
        usage_error(request, NULL, "`--after` goes with the formats ir and dot alone");
        return false;
    }
    return true;
}

static void read_environment(Request *request) {
    const char *no_fusion = getenv("MLOWER_NO_FUSION"), *gap = getenv("MLOWER_BUFFER_GAP");
    const char *times = getenv("MLOWER_TIME_PASSES");
    request->passes.no_fusion = no_fusion && strcmp(no_fusion, "1") == 0;
    request->passes.buffer_gap = gap ? MIN(MAX(strtoll(gap, NULL, 10), 0), INT32_MAX) : 0;
    request->times_stages = times && strcmp(times, "1") == 0;
}

static struct option *long_options(Arena *arena, unsigned groups) {
    struct option *list = NEW_ARRAY(arena, struct option, OPTION_COUNT + 2), *next = list;
    *next++ = (struct option){"help", no_argument, NULL, 'h'};
    for (int i = 0; i < OPTION_COUNT; i++)
        if (options[i].group & groups)
            *next++ =
                (struct option){options[i].name, options[i].value != NULL, NULL, FOUND_OPTION + i};
    return list;
}

static bool passes_rest_on(const Request *request) {
    return request->command->most_operands == PASSES_ON &&
           request->operands.count == request->command->least_operands;
}

ReadResult read_options(Request *request, int argc, char **argv) {
    Arena *arena = request->ctx->arena;
    unsigned groups = request->command->groups;
    const struct option *list = long_options(arena, groups);
    while (!passes_rest_on(request)) {
        const char *word = argv[optind];
        int found = getopt_long(argc, argv, groups & GROUP_BUILD ? "-:ho:" : "-:h", list, NULL);
        if (found == -1)
            break;
        if (found == 'h')
            return READ_HELP;
        if (found == FOUND_OPERAND) {
            VEC_PUSH(arena, request->operands, word);
            continue;
        }
        Option option = found == 'o' ? OPTION_OUTPUT : found - FOUND_OPTION;
        if (found == ':')
            usage_error(request, NULL, "`%s` needs a value", word);
        else if (found == '?' || is_abbreviated(word, option))
            report_unknown(request, word);
        else if (read_option(request, option, optarg))
            continue;
        return READ_FAILED;
    }
    for (int i = optind; i < argc; i++)
        VEC_PUSH(arena, request->operands, argv[i]);
    read_environment(request);
    return check_request(request) ? READ_DONE : READ_FAILED;
}
