/* The CUDA C of one model while it is written: its text, and the helpers that the text calls. */
#pragma once

#include "ir/kernel.h"

/* Each comes after those that it uses. */
typedef enum {
    HELPER_PACK,
    HELPER_MAXIMUM,
    HELPER_MINIMUM,
    HELPER_WRAPPING_ADD,
    HELPER_WRAPPING_SUB,
    HELPER_WRAPPING_MUL,
    HELPER_WRAPPING_ABS,
    HELPER_QUOTIENT,
    HELPER_MODULO,
    HELPER_SHIFT_LEFT,
    HELPER_SHIFT_RIGHT,
    HELPER_TRUNCATE_I32,
    HELPER_TRUNCATE_I64,
    HELPER_CHECKED,
    HELPER_JOIN_LANES,
    HELPER_SCAN_WARP,
    HELPER_PRECEDES,
    HELPER_SORT_BY_RANK,
    HELPER_SORT_BY_NETWORK,
    HELPER_COUNT
} Helper;

typedef struct {
    Context *ctx;
    Text text;
    int depth;
    bool uses[HELPER_COUNT];
} Source;

enum { WARP_THREADS = 32 };

typedef struct {
    int64_t blocks;
    int threads;
} Grid;

/* A string that lives as long as the compilation. */
const char *source_format(Source *s, const char *format, ...) PRINTF_LIKE(2, 3);
/* One indented line. One that ends in `{` opens a block, which `source_close` ends. */
void source_put(Source *s, const char *format, ...) PRINTF_LIKE(2, 3);
void source_close(Source *s);
/* Opens the kernel's function. */
void source_open_kernel(Source *s, const Kernel *kernel, int threads);
const char *source_param(Source *s, const Kernel *kernel, int param);
const char *source_type(DType dtype);

/* Gives the helper's name, and sees that the prelude defines it. */
const char *source_helper(Source *s, Helper helper);
void print_prelude(const Source *s, Text *out);
