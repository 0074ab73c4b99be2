/* All that decides what a compilation makes. A new option is a member here and a row in options.c.
 */
#pragma once

#include "ir/text.h"
#include "ir/type.h"

typedef enum { EMIT_EXE, EMIT_LIB, EMIT_SHARED } Emit;
typedef enum { TRANSFERS_ERROR, TRANSFERS_INSERT } Transfers;
typedef enum { CPU_PRECISION_FP32, CPU_PRECISION_BF16 } CpuPrecision;

/* Zeroed, they are the defaults. */
typedef struct {
    Emit emit;
    Strings weights;    /* the files to embed */
    const char *device; /* replaces the home device */
    Strings settings;   /* "name=value", each replacing a const */
    Precision precision;
    CpuPrecision cpu_precision;
    Quantization quantization;
    Transfers transfers;
    const char *target; /* "aarch64-linux-gnu"; NULL for this machine */
    const char *cc;
    Strings cc_flags;
    const char *cpu;
    Strings architectures; /* "sm_80" */
    Strings watched;       /* shell patterns over the names of values */
    Strings kept_outputs;  /* none: all */
    int64_t memory;        /* the most bytes that training may plan; 0 for no limit */
    bool debugs;
    bool is_inference;
    bool is_distributed;
    bool warnings_are_errors;

    bool no_fusion;       /* a kernel for each operation: the reference for fusion's tests */
    bool always_flash;    /* even where plain attention is faster, so that tests can be small */
    int64_t buffer_gap;   /* bytes left between buffers, so that a checker sees an overrun */
    int64_t vector_bytes; /* replaces the CPU's own width, so that tests can run any anywhere */
    bool emulates_dots;   /* bf16 goes in pairs on any CPU, so that tests can run that form */

    /* For the exporter's self-check. */
    bool fixed_random;       /* random numbers are a fixed sequence, and dropout keeps all */
    bool infers_in_training; /* inference runs in training mode */
} Options;

/* Whether the loss, the targets and the optimizers are left out. */
static inline bool only_infers(const Options *options) {
    return options->is_inference || options->kept_outputs.count > 0;
}

/* A command takes the options of the groups that it names. */
typedef enum {
    GROUP_COMPILE = 1 << 0,
    GROUP_BUILD = 1 << 1,
    GROUP_EXPLAIN = 1 << 2,
    GROUP_DUMP = 1 << 3,
    GROUP_OPT = 1 << 4,
    GROUP_CROSS = 1 << 5,
} OptionGroup;

/* What a row's member is. */
typedef enum {
    OPTION_FLAG,     /* bool */
    OPTION_CHOICE,   /* an enum; the row's `value` lists its names between bars, in order */
    OPTION_NUMBER,   /* int64_t, from 0; it may end in K, M or G */
    OPTION_TEXT,     /* const char * */
    OPTION_REPEATED, /* Strings: an item for each use */
    OPTION_LIST,     /* Strings: the items between commas */
} OptionKind;

typedef struct {
    const char *name; /* without its dashes; NULL if only `variable` sets it */
    OptionKind kind;
    size_t offset; /* of its member */
    unsigned groups;
    const char *value, *help;
    bool (*accepts)(const char *value); /* or NULL */
    const char *variable;               /* in the environment; the command line overrides it */
} OptionRow;

/* Ends with a zeroed row. */
extern const OptionRow compile_options[];

/* Sets the row's member of `owner`. False if `value` is not one that the row takes. */
bool option_store(Arena *arena, const OptionRow *row, void *owner, const char *value);
Strings option_choices(Arena *arena, const OptionRow *row);

/* Fills in the members that are still unset. Gives a row whose variable is wrong, or NULL. */
const OptionRow *options_read_environment(Arena *arena, Options *options);

/* Whether a pattern of `--watch` matches the name; and whether any of them does. */
bool pattern_matches(const char *pattern, const char *name);
bool is_watched(const Options *options, const char *name);

/* Appends text that differs whenever the options do.
 */
void options_write_key(const Options *options, Text *key);
