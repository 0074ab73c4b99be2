/* Lines, blocks and function headers of CUDA C. */
#include "codegen/cuda/source.h"

#include <inttypes.h>
#include <string.h>

enum { INDENT = 4 };

const char *source_format(Source *s, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    const char *string = arena_vprintf(s->ctx->arena, format, arguments);
    va_end(arguments);
    return string;
}

void source_put(Source *s, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    const char *line = arena_vprintf(s->ctx->arena, format, arguments);
    va_end(arguments);
    text_printf(&s->text, "%*s%s\n", INDENT * s->depth, "", line);
    if (*line && line[strlen(line) - 1] == '{')
        s->depth++;
}

void source_close(Source *s) {
    s->depth--;
    source_put(s, "}");
}

const char *source_type(DType dtype) {
    static const char *const names[DT_COUNT] = {
        [DT_BOOL] = "bool", [DT_U8] = "u8",      [DT_I32] = "int",   [DT_I64] = "i64",
        [DT_F32] = "float", [DT_F64] = "double", [DT_BF16] = "bf16",
    };
    return names[dtype];
}

const char *source_param(Source *s, const Kernel *kernel, int param) {
    const Param *p = &kernel->params.items[param];
    return source_format(s, "%s%d", !p->is_written ? "in" : p->is_read ? "inout" : "out", param);
}

static void open_body(Source *s, const Kernel *kernel) {
    for (int i = 0; i < kernel->params.count; i++) {
        const Param *param = &kernel->params.items[i];
        source_put(s, "%*s%s%s *__restrict__ %s%s", INDENT, "", param->is_written ? "" : "const ",
                   source_type(param->dtype), source_param(s, kernel, i),
                   i + 1 < kernel->params.count ? "," : ")");
    }
    s->parameters_end = s->text.length - strlen(")\n");
    source_put(s, "{");
}

const char *source_dim(Source *s, Dim d) {
    if (!dim_varies(d))
        return source_format(s, "%" PRId64, dim_fixed(d));
    int number = 0;
    while (number < s->sizes.count && !dim_equal(s->sizes.items[number], d))
        number++;
    if (number == s->sizes.count)
        VEC_PUSH(s->ctx->arena, s->sizes, d);
    return source_format(s, "size%d", number);
}

const char *source_divisor(Source *s, Dim d) {
    return source_dim(s, dim_larger(d, 1));
}

GpuSizes source_take_sizes(Source *s) {
    GpuSizes sizes = s->sizes;
    s->sizes = (GpuSizes){0};
    if (!sizes.count)
        return sizes;
    const char *rest = source_format(s, "%s", s->text.data + s->parameters_end);
    s->text.length = s->parameters_end;
    for (int i = 0; i < sizes.count; i++) {
        Dim d = sizes.items[i];
        bool fits_int = dim_min(d) >= INT32_MIN / 2 && dim_max(d) <= INT32_MAX / 2;
        text_printf(&s->text, ",\n%*sconst %s size%d", INDENT, "", fits_int ? "int" : "i64", i);
    }
    text_append(&s->text, rest);
    return sizes;
}

void source_open_kernel(Source *s, const Kernel *kernel, int threads) {
    /* Left to choose, ptxas spills a few of a tile's registers to fit one more block. */
    bool has_tiles = kernel->kind == KERNEL_ATTENTION || kernel->kind == KERNEL_MATMUL;
    source_put(s, "extern \"C\" __global__ __launch_bounds__(%d%s) void %s(", threads,
               has_tiles ? ", 2" : "", kernel->name);
    open_body(s, kernel);
}

const char *source_member_name(Source *s, const Kernel *kernel) {
    return source_format(s, "%s_block", kernel->name);
}

void source_open_member(Source *s, const Kernel *kernel) {
    source_put(s, "HELPER void %s(unsigned block,", source_member_name(s, kernel));
    open_body(s, kernel);
}

const char *source_extents(Source *s, const Kernel *kernel, AxisRole role) {
    Shape shape = {0};
    for (int axis = 0; axis < kernel->axis_count; axis++)
        if (kernel->axes[axis].role == role)
            shape.dims[shape.rank++] = kernel->axes[axis].extent;
    return shape_text(s->ctx->arena, shape);
}

const char *source_position(Source *s, const Kernel *kernel, AxisSet axes, int axis,
                            const char *flat) {
    AxisSet faster = axes & ~ALL_AXES(axis + 1), slower = axes & ALL_AXES(axis);
    if (faster)
        flat = source_format(s, "%s / %s", flat, source_divisor(s, kernel_points(kernel, faster)));
    return slower ? source_format(s, "%s %% %s", flat, source_divisor(s, kernel->axes[axis].extent))
                  : flat;
}
