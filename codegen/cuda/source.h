/* The CUDA C of one model while it is written. */
#pragma once

#include "ir/kernel.h"

typedef struct {
    Context *ctx;
    Text text;
    int depth;
} Source;

enum { WARP_THREADS = 32 };

typedef struct {
    int64_t blocks;
    int threads;
    int shared_bytes; /* those that the launch has to give */
} Grid;

/* A string that lives as long as the compilation. */
const char *source_format(Source *s, const char *format, ...) PRINTF_LIKE(2, 3);
/* One indented line. One that ends in `{` opens a block, which `source_close` ends. */
void source_put(Source *s, const char *format, ...) PRINTF_LIKE(2, 3);
void source_close(Source *s);
/* Opens the kernel's function. */
void source_open_kernel(Source *s, const Kernel *kernel, int threads);
/* Likewise the function through which a joined kernel runs it. */
void source_open_member(Source *s, const Kernel *kernel);
const char *source_member_name(Source *s, const Kernel *kernel);
const char *source_param(Source *s, const Kernel *kernel, int param);
const char *source_type(DType dtype);
/* The extents of the axes with this role, as "[8, 5]". */
const char *source_extents(Source *s, const Kernel *kernel, AxisRole role);
/* The position on `axis`, given the variable `flat` that counts through all of `axes`. */
const char *source_position(Source *s, const Kernel *kernel, AxisSet axes, int axis,
                            const char *flat);

/* The parts of prelude.cuh that the text needs. */
void print_prelude(const Source *s, Text *out);
