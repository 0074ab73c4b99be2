/* Reading the command line by the tables of options, and printing their help. */
#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cli/cli.h"

#define AT(member) offsetof(Request, member)

static bool is_depth(const char *value) {
    return *value > '0' && !value[strspn(value, "0123456789")];
}

/* The first row is also `-o`. */
static const OptionRow request_options[] = {
    {"output", OPTION_TEXT, AT(output), GROUP_BUILD, "PATH",
     .help = "where to write; NAME.o gets an object file"},
    {"depfile", OPTION_TEXT, AT(depfile), GROUP_BUILD, "FILE",
     .help = "write what the output depends on, for Make"},
    {"json", OPTION_FLAG, AT(as_json), GROUP_EXPLAIN, .help = "print JSON in place of a table"},
    {"after", OPTION_TEXT, AT(after), GROUP_DUMP, "PASS",
     .help = "stop after a pass, `" FRONTEND_STAGE "`, or each of `all`"},
    {"format", OPTION_CHOICE, AT(format), GROUP_DUMP, "ir|dot|llvm|asm|cuda|ptx",
     .help = "what to print"},
    {"entry", OPTION_TEXT, AT(entry), GROUP_DUMP, "NAME", .help = "only this entry point"},
    {"depth", OPTION_NUMBER, AT(depth), GROUP_DUMP, "1|2|...",
     .help = "with dot: a box for each module down to this depth", .accepts = is_depth},
    {"passes", OPTION_LIST, AT(pass_names), GROUP_OPT, "A,B",
     .help = "the passes to run; `mlower passes` lists them"},
    {"allow", OPTION_REPEATED, AT(allowed_codes), GROUP_COMPILE, "CODE",
     .help = "do not report this warning; may be repeated"},
    {"diagnostics", OPTION_CHOICE, AT(diagnostics), GROUP_COMPILE, "text|json",
     .help = "the form of errors and warnings; json goes to stdout"},
    {0},
};

typedef struct {
    const OptionRow *row;
    bool is_compile_option;
} Option;

typedef VEC(Option) OptionList;

/* What getopt_long returns: an operand, or an option's place in the list, clear of the letters. */
enum { FOUND_OPERAND = 1, FOUND_OPTION = 256 };

static OptionList options_of(Arena *arena, unsigned groups) {
    OptionList list = {0};
    const OptionRow *tables[] = {request_options, compile_options};
    for (int i = 0; i < COUNT_OF(tables); i++)
        for (const OptionRow *row = tables[i]; row->name || row->variable; row++)
            if (row->groups & groups)
                VEC_PUSH(arena, list, (Option){row, tables[i] == compile_options});
    return list;
}

void usage_error(const Request *request, const char *help, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    const char *message = arena_vprintf(request->ctx->arena, format, arguments);
    fprintf(stderr, "mlower: error: %s\n", escape_controls(request->ctx->arena, message));
    va_end(arguments);
    if (help)
        fprintf(stderr, "help: %s\n", help);
    else if (request->command)
        fprintf(stderr, "help: see `mlower %s --help`\n", request->command->name);
    else
        fprintf(stderr, "help: see `mlower --help`\n");
}

const char *did_you_mean(const Request *request, NearMiss near) {
    return near.best ? arena_printf(request->ctx->arena, "did you mean `%s`?", near.best) : NULL;
}

void print_options(Text *out, unsigned groups) {
    OptionList options = options_of(out->arena, groups);
    VEC_EACH (option, options) {
        const OptionRow *row = option->row;
        const char *usage =
            arena_printf(out->arena, "%s--%s %s", row == request_options ? "-o, " : "", row->name,
                         row->value ? row->value : "");
        text_printf(out, "  %-34s %s\n", usage, row->help);
    }
}

static bool is_pass(Request *request, const char *name) {
    if (pass_named(name))
        return true;
    NearMiss near = {.word = name};
    for (int i = 0; i < pass_count(); i++)
        near_miss_offer(&near, pass_at(i)->name);
    usage_error(request, did_you_mean(request, near),
                "there is no pass `%s`; `mlower passes` lists them", name);
    return false;
}

static bool allow_code(Request *request, const char *name) {
    Code code;
    if (code_from_name(name, &code)) {
        request->ctx->allowed[code] = true;
        return true;
    }
    NearMiss near = {.word = name};
    for (code = 0; code < CODE_COUNT; code++)
        near_miss_offer(&near, code_name(code));
    usage_error(request, did_you_mean(request, near), "there is no diagnostic `%s` to allow", name);
    return false;
}

static bool read_option(Request *request, Option option, const char *value) {
    const OptionRow *row = option.row;
    Arena *arena = request->ctx->arena;
    if (value && !*value && row->kind != OPTION_LIST) {
        usage_error(request, NULL, "the value of `--%s` is empty", row->name);
        return false;
    }
    void *owner = option.is_compile_option ? (void *)&request->ctx->options : request;
    if (option_store(arena, row, owner, value))
        return true;
    NearMiss near = {.word = value};
    Strings choices = option_choices(arena, row);
    VEC_EACH (choice, choices)
        near_miss_offer(&near, *choice);
    usage_error(request, did_you_mean(request, near), "`--%s` takes %s, not `%s`", row->name,
                row->value, value);
    return false;
}

static void report_unknown(Request *request, OptionList options, const char *word) {
    Arena *arena = request->ctx->arena;
    const Command *command = request->command;
    NearMiss near = {.word = arena_string(arena, word, strcspn(word, "="))};
    near_miss_offer(&near, "--help");
    VEC_EACH (option, options) {
        const char *flag = arena_printf(arena, "--%s", option->row->name);
        if (strcmp(flag, near.word) == 0) {
            usage_error(request, NULL, "`%s` takes no value", flag);
            return;
        }
        near_miss_offer(&near, flag);
    }
    usage_error(request, did_you_mean(request, near), "`mlower %s` has no option `%s`%s",
                command->name, near.word,
                command->most_operands == PASSES_ON ? "; the binary's options follow COMMAND" : "");
}

/* An abbreviation would stop working the day that another option began the same way. */
static bool is_abbreviated(const char *word, Option option) {
    return word[1] == '-' && strcspn(word + 2, "=") != strlen(option.row->name);
}

static bool check_names(Request *request) {
    const char *after = request->after;
    bool are_known = !after || strcmp(after, "all") == 0 || strcmp(after, FRONTEND_STAGE) == 0 ||
                     is_pass(request, after);
    VEC_EACH (name, request->pass_names)
        are_known = are_known && is_pass(request, *name);
    VEC_EACH (name, request->allowed_codes)
        are_known = are_known && allow_code(request, *name);
    return are_known;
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
    if ((request->after || request->entry) && request->format != FORMAT_IR &&
        request->format != FORMAT_DOT) {
        usage_error(request, NULL, "`--%s` goes with the formats ir and dot alone",
                    request->after ? "after" : "entry");
        return false;
    }
    if (request->depth && request->format != FORMAT_DOT) {
        usage_error(request, NULL, "`--depth` needs `--format dot`");
        return false;
    }
    return true;
}

static bool read_environment(Request *request) {
    Context *ctx = request->ctx;
    const char *times = getenv("MLOWER_TIME_PASSES");
    request->times_stages = times && strcmp(times, "1") == 0;
    const OptionRow *wrong = options_read_environment(ctx->arena, &ctx->options);
    if (wrong)
        usage_error(request, NULL, "the variable %s takes %s", wrong->variable, wrong->value);
    return !wrong;
}

static struct option *long_options(Arena *arena, OptionList options) {
    struct option *list = NEW_ARRAY(arena, struct option, options.count + 2);
    for (int i = 0; i < options.count; i++) {
        const OptionRow *row = options.items[i].row;
        list[i] = (struct option){row->name, row->kind != OPTION_FLAG, NULL, FOUND_OPTION + i};
    }
    list[options.count] = (struct option){"help", no_argument, NULL, 'h'};
    return list;
}

static bool passes_rest_on(const Request *request) {
    return request->command->most_operands == PASSES_ON &&
           request->operands.count == request->command->least_operands;
}

ReadResult read_options(Request *request, int argc, char **argv) {
    Arena *arena = request->ctx->arena;
    unsigned groups = request->command->groups;
    OptionList options = options_of(arena, groups);
    const struct option *list = long_options(arena, options);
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
        int place = found == 'o' ? 0 : found - FOUND_OPTION;
        if (found == ':')
            usage_error(request, NULL, "`%s` needs a value", word);
        else if (found == '?' || is_abbreviated(word, options.items[place]))
            report_unknown(request, options, word);
        else if (read_option(request, options.items[place], optarg))
            continue;
        return READ_FAILED;
    }
    for (int i = optind; i < argc; i++)
        VEC_PUSH(arena, request->operands, argv[i]);
    if (!check_names(request) || !check_request(request) || !read_environment(request))
        return READ_FAILED;
    context_set_options(request->ctx, request->ctx->options);
    return READ_DONE;
}
