#include "ir/options.h"

#include <fnmatch.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "ir/table.h"

static bool is_device(const char *value) {
    Device device;
    return device_from_name(value, DEVICE_CPU, &device);
}

static bool is_setting(const char *value) {
    return *value != '=' && strchr(value, '=');
}

static bool is_not_zero(const char *number) {
    return strtoll(number, NULL, 10) != 0;
}

static bool has_an_item(const char *list) {
    return list[strspn(list, ",")] != '\0';
}

#define AT(member) offsetof(Options, member)

const OptionRow compile_options[] = {
    {"emit", OPTION_CHOICE, AT(emit), GROUP_BUILD | GROUP_DUMP, "exe|lib|shared",
     .help = "a program, or a library and its header"},
    {"embed", OPTION_REPEATED, AT(weights), GROUP_BUILD, "WEIGHTS",
     .help = "put these weights inside; may be repeated"},
    {"target", OPTION_TEXT, AT(target), GROUP_CROSS, "TRIPLE",
     .help = "build for another machine, such as aarch64-linux-gnu"},
    {"cc", OPTION_TEXT, AT(cc), GROUP_CROSS, "PROGRAM",
     .help = "the C compiler that links; default: cc, or TRIPLE-gcc"},
    {"cc-flag", OPTION_REPEATED, AT(cc_flags), GROUP_CROSS, "FLAG",
     .help = "a flag for that compiler; may be repeated"},
    {"device", OPTION_TEXT, AT(device), GROUP_COMPILE, "cpu|cuda|cuda:N",
     .help = "the home device, with N below 16", .accepts = is_device},
    {"set", OPTION_REPEATED, AT(settings), GROUP_COMPILE, "NAME=VALUE",
     .help = "replace a const; may be repeated", .accepts = is_setting},
    {"precision", OPTION_CHOICE, AT(precision), GROUP_COMPILE | GROUP_OPT, "fp32|tf32|bf16",
     .help = "the precision of a GPU's matmuls"},
    {"cpu-precision", OPTION_CHOICE, AT(cpu_precision), GROUP_COMPILE | GROUP_OPT, "fp32|bf16",
     .help = "the precision of the CPU's matmuls"},
    {"quantize", OPTION_CHOICE, AT(quantization), GROUP_COMPILE | GROUP_OPT, "none|bf16|int8",
     .help = "keep the weights in this form, and leave out training"},
    {"memory", OPTION_NUMBER, AT(memory), GROUP_COMPILE, "N[K|M|G]",
     .help = "recompute until training fits in this many bytes", .accepts = is_not_zero},
    {"transfers", OPTION_CHOICE, AT(transfers), GROUP_COMPILE | GROUP_OPT, "error|insert",
     .help = "refuse operands on two devices, or copy them"},
    {"cpu", OPTION_TEXT, AT(cpu), GROUP_COMPILE, "NAME",
     .help = "the CPU to compile for, as x86-64-v3; default: this one"},
    {"arch", OPTION_LIST, AT(architectures), GROUP_COMPILE, "sm_80,sm_90",
     .help = "the GPUs to compile for", .variable = "MLOWER_CUDA_ARCH"},
    {"watch", OPTION_REPEATED, AT(watched), GROUP_COMPILE, "PATTERN",
     .help = "also output the values with these names; may be repeated"},
    {"debug", OPTION_FLAG, AT(debugs), GROUP_COMPILE,
     .help = "name the operation that first makes a NaN or an infinity"},
    {"inference", OPTION_FLAG, AT(is_inference), GROUP_COMPILE,
     .help = "leave out the loss, the targets and training"},
    {"keep-outputs", OPTION_LIST, AT(kept_outputs), GROUP_COMPILE, "A,B",
     .help = "infer only these, from only the inputs that they need", .accepts = has_an_item},
    {"distributed", OPTION_FLAG, AT(is_distributed), GROUP_COMPILE,
     .help = "train on several ranks, under `mpirun`"},
    {"werror", OPTION_FLAG, AT(warnings_are_errors), GROUP_COMPILE,
     .help = "treat warnings as errors"},

    {NULL, OPTION_FLAG, AT(no_fusion), .variable = "MLOWER_NO_FUSION"},
    {NULL, OPTION_FLAG, AT(always_flash), .variable = "MLOWER_ALWAYS_FLASH"},
    {NULL, OPTION_NUMBER, AT(buffer_gap), .value = "BYTES", .variable = "MLOWER_BUFFER_GAP"},
    {NULL, OPTION_NUMBER, AT(vector_bytes), .value = "BYTES", .variable = "MLOWER_VECTOR_BYTES"},
    {NULL, OPTION_FLAG, AT(emulates_dots), .variable = "MLOWER_EMULATE_DOTS"},
    {NULL, OPTION_FLAG, AT(fixed_random), .variable = "MLOWER_FIXED_RANDOM"},
    {NULL, OPTION_FLAG, AT(infers_in_training), .variable = "MLOWER_INFER_IN_TRAINING"},
    {0},
};

_Static_assert(MAX_GPUS == 16, "the help of `--device` gives the limit");

/* Leaves out empty items. */
static void split_onto(Arena *arena, const char *list, const char *separator, Strings *items) {
    char *rest = arena_printf(arena, "%s", list);
    for (char *item; (item = strsep(&rest, separator));)
        if (*item)
            VEC_PUSH(arena, *items, item);
}

Strings option_choices(Arena *arena, const OptionRow *row) {
    Strings choices = {0};
    if (row->kind == OPTION_CHOICE)
        split_onto(arena, row->value, "|", &choices);
    return choices;
}

static bool read_choice(Strings choices, const char *value, int *choice) {
    for (*choice = 0; *choice < choices.count; ++*choice)
        if (strcmp(value, choices.items[*choice]) == 0)
            return true;
    return false;
}

static bool read_number(const char *value, int64_t *number) {
    enum { LARGEST_BITS = 50 };
    static const char units[] = "KMG";
    char *end;
    *number = strtoll(value, &end, 10);
    const char *unit = *end ? strchr(units, *end) : NULL;
    int shift = unit ? 10 * (int)(unit - units + 1) : 0;
    if (end == value || end[unit != NULL] || *number < 0 || *number >> (LARGEST_BITS - shift))
        return false;
    *number <<= shift;
    return true;
}

bool option_store(Arena *arena, const OptionRow *row, void *owner, const char *value) {
    void *member = (char *)owner + row->offset;
    if (row->accepts && !row->accepts(value))
        return false;
    switch (row->kind) {
    case OPTION_FLAG: *(bool *)member = !value || strcmp(value, "1") == 0; break;
    case OPTION_CHOICE: return read_choice(option_choices(arena, row), value, member);
    case OPTION_NUMBER: return read_number(value, member);
    case OPTION_TEXT: *(const char **)member = value; break;
    case OPTION_REPEATED: VEC_PUSH(arena, *(Strings *)member, value); break;
    case OPTION_LIST: split_onto(arena, value, ",", member); break;
    }
    return true;
}

const OptionRow *options_read_environment(Arena *arena, Options *options) {
    for (const OptionRow *row = compile_options; row->name || row->variable; row++) {
        const char *value = row->variable ? getenv(row->variable) : NULL;
        bool is_given =
            row->kind == OPTION_LIST && ((Strings *)((char *)options + row->offset))->count;
        if (value && *value && !is_given && !option_store(arena, row, options, value))
            return row;
    }
    return NULL;
}

void options_write_key(const Options *options, Text *key) {
    for (const OptionRow *row = compile_options; row->name || row->variable; row++) {
        const void *member = (const char *)options + row->offset;
        switch (row->kind) {
        case OPTION_FLAG: text_printf(key, "%d", *(const bool *)member); break;
        case OPTION_CHOICE: text_printf(key, "%d", *(const int *)member); break;
        case OPTION_NUMBER: text_printf(key, "%" PRId64, *(const int64_t *)member); break;
        case OPTION_TEXT:
            if (*(const char *const *)member)
                text_quote(key, *(const char *const *)member);
            break;
        case OPTION_REPEATED:
        case OPTION_LIST:
            VEC_EACH (item, *(const Strings *)member)
                text_quote(key, *item);
            break;
        }
        text_append(key, ";");
    }
}

/* A name may hold brackets, which a pattern would read as a set. */
bool pattern_matches(const char *pattern, const char *name) {
    return strcmp(pattern, name) == 0 || fnmatch(pattern, name, 0) == 0;
}

bool is_watched(const Options *options, const char *name) {
    VEC_EACH (pattern, options->watched)
        if (pattern_matches(*pattern, name))
            return true;
    return false;
}
