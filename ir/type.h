/* Element types, shapes, strided views and devices. */
#pragma once

#include "ir/dim.h"

/* Lowering adds axes, so the IR has room for more than a description may use. */
enum { MAX_RANK = 14 };

/*
 * Complex numbers are pairs of reals by the time they reach the IR. A bool is one byte, 0 or 1.
 * DT_BF16 is only moved, multiplied as matrices, and cast to and from f32. It counts as no
 * float, and its Scalar is its bits.
 */
typedef enum { DT_BOOL, DT_U8, DT_I32, DT_I64, DT_F32, DT_F64, DT_BF16, DT_COUNT } DType;

/* What the operands of float32 matmuls are rounded to. */
typedef enum { PRECISION_FP32, PRECISION_TF32, PRECISION_BF16 } Precision;
/* The form in which inference keeps the weights of matmuls and embeddings. */
typedef enum { QUANTIZE_NONE, QUANTIZE_BF16, QUANTIZE_INT8 } Quantization;

int dtype_bytes(DType dtype);
const char *dtype_name(DType dtype);       /* "f32" */
const char *dtype_torch_name(DType dtype); /* "float32" */

static inline bool dtype_is_float(DType dtype) {
    return dtype == DT_F32 || dtype == DT_F64;
}

/* `real` for the float types, already rounded to the type; `integer` for the others. */
typedef union {
    double real;
    int64_t integer;
} Scalar;

Scalar scalar_from_double(DType dtype, double number);
Scalar scalar_from_int(DType dtype, int64_t number);
double bf16_value(Scalar scalar);
Scalar scalar_read(DType dtype, const void *data, int64_t index);
void scalar_write(DType dtype, void *data, int64_t index, Scalar scalar);

/* Dims past the rank are zero. One that is 0 never reaches a kernel; one that varies may be 0
 * there. */
typedef struct {
    int rank;
    Dim dims[MAX_RANK];
} Shape;

/* Of one to six integers or Dims. */
#define SHAPE(...)                                                                                 \
    PADDED_SHAPE(SEVENTH(__VA_ARGS__, 6, 5, 4, 3, 2, 1, 0), __VA_ARGS__, 0, 0, 0, 0, 0, 0)
#define SEVENTH(a, b, c, d, e, f, seventh, ...) seventh
#define PADDED_SHAPE(rank, a, b, c, d, e, f, ...)                                                  \
    ((Shape){rank, {DIM(a), DIM(b), DIM(c), DIM(d), DIM(e), DIM(f)}})
#define SCALAR_SHAPE ((Shape){0})

/* A set of axes, bit i for axis i. */
typedef uint32_t AxisSet;
#define AXIS(i) ((AxisSet)1 << (i))
#define ALL_AXES(rank) (AXIS(rank) - 1)

Dim shape_count(Shape shape);
Dim shape_count_between(Shape shape, int first, int end); /* of the axes before `end` */
int64_t shape_count_hint(Shape shape);                    /* for cost models */
int64_t shape_count_max(Shape shape);
bool shape_is_empty(Shape shape); /* at every size */
bool shape_varies(Shape shape);
bool shape_equal(Shape a, Shape b);
Shape shape_insert(Shape shape, int axis, Dim size);
Shape shape_remove(Shape shape, AxisSet axes);
Shape shape_reduced(Shape shape, AxisSet axes);    /* those axes become 1 */
const char *shape_text(Arena *arena, Shape shape); /* "[8, 5]" */

typedef struct {
    DType dtype;
    Shape shape;
} Type;

int64_t type_bytes(Type type); /* at the largest sizes */
Dim type_exact_bytes(Type type);
bool type_equal(Type a, Type b);

/*
 * Element (i, j, ...) of a view is element `offset + i * strides[0] + j * strides[1] + ...` of its
 * base, counted in row-major order. Strides may be zero, negative or overlapping.
 */
typedef struct {
    Shape shape;
    Dim offset;
    Dim strides[MAX_RANK];
} View;

View view_whole(Shape shape);
View view_permute(View view, const int *order); /* new axis i is old axis order[i] */
View view_slice(View view, int axis, Dim start, Dim count, int64_t step);
View view_broadcast(View view, Shape shape); /* NumPy's rule: axes align at the end */
/* False when the elements cannot be walked in the new shape by strides alone. */
bool view_reshape(View view, Shape shape, View *result);
/* `outer` views the elements of `inner`; false when no single view of inner's base does that. */
bool view_compose(View inner, View outer, View *result);
/* An axis to be cut in two, of which the faster has `inner` elements. */
typedef struct {
    int axis; /* -1 for none */
    Dim inner;
} AxisSplit;
/* As `view_compose`. A failure also names a split of `outer` that gets further, if one does. */
bool view_compose_or_split(View inner, View outer, View *result, AxisSplit *split);
View view_split(View view, AxisSplit split);
/* Inserts an axis before `axis`, or removes some. */
View view_with_axis(View view, int axis, Dim size, Dim stride);
View view_without_axes(View view, AxisSet axes);
/* The axes by the hints of their strides' magnitudes, slowest first; equal ones keep their order.
 */
void view_axis_order(View view, int *order);
/* The same elements in the same order, on the fewest axes. */
View view_coalesce(View view);
bool view_equal(View a, View b);
bool view_varies(View view);
bool view_is_contiguous(View view);
/* True only when no two elements share a place. */
bool view_is_injective(View view);
/* The least and the greatest element of the base that a non-empty view touches. */
void view_bounds(View view, Dim *first, Dim *last);
/* The least and greatest coordinate along an axis of `base`; false if the view wraps around it. */
bool view_range(View view, Shape base, int axis, Dim *first, Dim *last);

/* `cuda:N` is DEVICE_CUDA + N. */
typedef int Device;
enum { DEVICE_NONE, DEVICE_CPU, DEVICE_CUDA, MAX_GPUS = 16, DEVICE_END = DEVICE_CUDA + MAX_GPUS };

static inline bool device_is_gpu(Device device) {
    return device >= DEVICE_CUDA;
}

const char *device_name(Device device);
/* Reads "cpu", "cuda" and "cuda:N". Bare "cuda" is `home` if that is a GPU, else cuda:0. */
bool device_from_name(const char *name, Device home, Device *device);
