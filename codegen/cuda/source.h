/* The CUDA C of one model while it is written. */
#pragma once

#include "ir/kernel.h"

typedef VEC(Dim) GpuSizes;

typedef struct {
    Context *ctx;
    Text text;
    int depth;
    /* The Dims that vary in the function under way. The host passes them after its addresses. */
    GpuSizes sizes;
    size_t parameters_end; /* where in the text they are to be declared */
} Source;

enum { WARP_THREADS = 32 };

typedef struct {
    Dim blocks; /* with none, it is not launched */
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
/* A number, or the name of the parameter that holds it. */
const char *source_dim(Source *s, Dim d);
/* The same for a divisor, which is 1 where the Dim is 0 and nothing uses the quotient. */
const char *source_divisor(Source *s, Dim d);
/* Declares those parameters in the function that was opened last, and gives their Dims. */
GpuSizes source_take_sizes(Source *s);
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
