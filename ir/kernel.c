#include "ir/kernel.h"

#include <math.h>

#include "ir/winograd.h"

const char *kernel_kind_name(KernelKind kind) {
    static const char *const kinds[] = {"loop",      "sequence",   "matmul", "sort",
                                        "fft",       "winograd",   "joined", "batched",
                                        "attention", "all_reduce", "await",  "size"};
    return kinds[kind];
}

AxisSet kernel_axes_of(const Kernel *kernel, AxisRole role) {
    AxisSet axes = 0;
    for (int i = 0; i < kernel->axis_count; i++)
        axes |= kernel->axes[i].role == role ? AXIS(i) : 0;
    return axes;
}

static Shape domain_of(const Kernel *kernel, AxisSet axes) {
    Shape domain = {0};
    for (int i = 0; i < kernel->axis_count; i++)
        if (axes & AXIS(i))
            domain.dims[domain.rank++] = kernel->axes[i].extent;
    return domain;
}

Dim kernel_points(const Kernel *kernel, AxisSet axes) {
    return shape_count(domain_of(kernel, axes));
}

int64_t kernel_points_hint(const Kernel *kernel, AxisSet axes) {
    return shape_count_hint(domain_of(kernel, axes));
}

static bool access_varies(const Kernel *kernel, const Access *access) {
    return view_varies(affine_view(kernel, &access->index)) || dim_varies(access->step);
}

bool kernel_varies(const Kernel *kernel) {
    bool varies = dim_varies(kernel->unread[0]) || dim_varies(kernel->unread[1]) ||
                  shape_varies(domain_of(kernel, ALL_AXES(MAX_AXES)));
    VEC_EACH (expr, kernel->exprs)
        varies |=
            access_varies(kernel, &expr->access) || dim_varies(expr->low) || dim_varies(expr->high);
    VEC_EACH (store, kernel->stores)
        varies |= access_varies(kernel, &store->access);
    VEC_EACH (member, kernel->members)
        varies |= kernel_varies(*member);
    for (int role = 0; kernel->attention && role < ATTENTION_ROLES; role++)
        varies |= view_varies(kernel->attention->roles[role].view);
    return varies;
}

AxisSet affine_axes(const Affine *index) {
    AxisSet axes = 0;
    for (int i = 0; i < MAX_AXES; i++)
        axes |= dim_equal(index->strides[i], 0) ? 0 : AXIS(i);
    return axes;
}

View affine_view(const Kernel *kernel, const Affine *index) {
    View view = {.shape.rank = kernel->axis_count, .offset = index->offset};
    for (int i = 0; i < kernel->axis_count; i++) {
        view.shape.dims[i] = kernel->axes[i].extent;
        view.strides[i] = index->strides[i];
    }
    return view;
}

static const Expr *second_operand(const Kernel *kernel) {
    return &kernel->exprs.items[kernel_matmul(kernel)->args[1]];
}

Quantization kernel_quantization(const Kernel *kernel) {
    DType dtype = kernel->on_gpu ? DT_F32 : second_operand(kernel)->dtype;
    return dtype == DT_U8 ? QUANTIZE_INT8 : dtype == DT_BF16 ? QUANTIZE_BF16 : QUANTIZE_NONE;
}

/* Every other axis must move by whole panels, or the strides would not say where a column lies. */
int quantized_column_axis(const Kernel *kernel) {
    const Dim *strides = second_operand(kernel)->access.index.strides;
    int64_t depth = round_up(kernel_points_hint(kernel, kernel_axes_of(kernel, AXIS_INNER)),
                             packed_depth_grain(kernel_quantization(kernel)));
    int found = -1;
    for (int axis = 0; axis < kernel->axis_count; axis++) {
        if (kernel->axes[axis].role != AXIS_COLUMN)
            continue;
        if (dim_equal(strides[axis], depth))
            found = axis;
        else if (!dim_divides(DIM(depth * QUANTIZED_PANEL), strides[axis], NULL))
            return -1;
    }
    return found >= 0 && !dim_varies(kernel->axes[found].extent) ? found : -1;
}

const Expr *kernel_matmul(const Kernel *kernel) {
    VEC_EACH (expr, kernel->exprs)
        if (expr->kind == EXPR_MATMUL)
            return expr;
    return NULL;
}

/* Forward has two matmuls of this size. Each gradient works the weights out again. */
static double attention_flops(const AttentionKernel *kernel) {
    static const int matmuls[] = {[ATTENTION_FORWARD] = 2,
                                  [ATTENTION_QUERY_GRAD] = 3,
                                  [ATTENTION_KEY_GRAD] = 4,
                                  [ATTENTION_JOINED_GRADS] = 5};
    Shape queries = kernel->roles[ATTENTION_QUERIES].view.shape;
    double keys = (double)dim_hint(kernel->roles[ATTENTION_KEYS].view.shape.dims[2]),
           length = (double)dim_hint(queries.dims[2]);
    if (kernel->attention.is_causal) {
        double square = MIN(keys, length);
        keys = square - square * (square - 1) / 2 / length;
    }
    return 2 * matmuls[kernel->part] * (double)shape_count_hint(queries) * keys;
}

double kernel_flops(const Kernel *kernel) {
    if (kernel->kind == KERNEL_FFT) /* by the usual count */
        return 5 * (double)kernel_points_hint(kernel, ALL_AXES(kernel->axis_count)) *
               log2((double)dim_fixed(kernel->axes[1].extent));
    if (kernel->kind == KERNEL_WINOGRAD)
        return 2.0 * WINOGRAD_PLACES *
               (double)kernel_points_hint(kernel, ALL_AXES(WINOGRAD_TAP_Y) | AXIS(WINOGRAD_IN));
    double flops = kernel->attention ? attention_flops(kernel->attention) : 0;
    VEC_EACH (member, kernel->members)
        flops += kernel_flops(*member);
    VEC_EACH (expr, kernel->exprs) {
        if (!dtype_is_float(expr->dtype) && expr->kind != EXPR_MATMUL)
            continue;
        if (expr->kind == EXPR_MATMUL)
            flops += 2 * (double)kernel_points_hint(kernel, ALL_AXES(kernel->axis_count));
        else if (expr->kind == EXPR_REDUCE || expr->kind == EXPR_PIECE_REDUCE)
            flops += (double)kernel_points_hint(kernel, kernel->exprs.items[expr->args[0]].axes);
        else if (expr->kind == EXPR_ELEMENTWISE || expr->kind == EXPR_SCAN)
            flops += (double)kernel_points_hint(kernel, expr->axes);
    }
    return flops;
}

static int64_t span_hint(View view) {
    Dim first, last;
    view_bounds(view, &first, &last);
    return dim_hint(dim_sub(last, first)) + 1;
}

/* Overlapping windows count once. */
static double access_bytes(const Kernel *kernel, const Access *access, AxisSet axes) {
    int64_t elements = kernel_points_hint(kernel, axes);
    if (access->dynamic < 0)
        elements = MIN(elements, span_hint(affine_view(kernel, &access->index)));
    return (double)elements * dtype_bytes(kernel->params.items[access->param].dtype);
}

static double attention_bytes(const Kernel *kernel) {
    double bytes = 0;
    for (int role = 0; role < ATTENTION_ROLES; role++) {
        int param = kernel->attention->roles[role].param;
        View view = kernel->attention->roles[role].view;
        if (param >= 0)
            bytes += (double)MIN(shape_count_hint(view.shape), span_hint(view)) *
                     dtype_bytes(kernel->params.items[param].dtype);
    }
    return bytes;
}

/* The pixels, the outputs and the transformed taps. */
static double winograd_bytes(const Kernel *kernel) {
    int64_t tiles = kernel_points_hint(kernel, ALL_AXES(WINOGRAD_OUT));
    int64_t in = dim_hint(kernel->axes[WINOGRAD_IN].extent),
            out = dim_hint(kernel->axes[WINOGRAD_OUT].extent);
    return (double)(tiles * WINOGRAD_TILE * WINOGRAD_TILE * (in + out) +
                    WINOGRAD_PLACES * in * out) *
           dtype_bytes(kernel->params.items[0].dtype);
}

double kernel_bytes(const Kernel *kernel) {
    if (kernel->kind == KERNEL_WINOGRAD)
        return winograd_bytes(kernel);
    double bytes = kernel->attention ? attention_bytes(kernel) : 0;
    VEC_EACH (member, kernel->members)
        bytes += kernel_bytes(*member);
    if (kernel->kind == KERNEL_FFT)
        bytes += 2 * (double)kernel_points_hint(kernel, ALL_AXES(kernel->axis_count)) *
                 dtype_bytes(kernel->params.items[0].dtype);
    if (kernel->kind == KERNEL_SORT || kernel->kind == KERNEL_ALL_REDUCE)
        VEC_EACH (param, kernel->params)
            bytes += (double)kernel_points_hint(kernel, ALL_AXES(kernel->axis_count)) *
                     dtype_bytes(param->dtype);
    VEC_EACH (expr, kernel->exprs)
        if (expr->kind == EXPR_LOAD)
            bytes += access_bytes(kernel, &expr->access, expr->axes);
    VEC_EACH (store, kernel->stores) {
        const Access *access = &store->access;
        AxisSet dynamic = access->dynamic < 0 ? 0 : kernel->exprs.items[access->dynamic].axes;
        bytes += access_bytes(kernel, access, affine_axes(&access->index) | dynamic);
    }
    return bytes;
}
