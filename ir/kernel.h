/*
 * The kernel form that both back ends compile: a loop domain, affine indices, a graph of scalar
 * expressions, and stores. It has no masks, and every access is in bounds.
 *
 * Points that differ on an outer axis are independent. A parameter that is written is read, if at
 * all, only at the element that the same point writes or at elements that no point writes, and
 * reads see the old contents. Different parameters never overlap where one is written.
 */
#pragma once

#include "ir/graph.h"

/* The addresses of a GPU kernel's parameters fit the 4 KiB that every driver takes. */
enum { MAX_AXES = MAX_RANK, MOST_GPU_PARAMS = 512 };

enum { LARGEST_FFT_RADIX = 31 };

typedef enum {
    /*
     * Elementwise work and reductions. Each point of the outer axes makes `pass_count` passes over
     * the inner axes, in any order that the shape alone decides. A kernel with no inner axis has
     * no pass. Stores that do not vary along an inner axis come after the last pass.
     */
    KERNEL_LOOP,
    /* As KERNEL_LOOP, with one pass that visits the inner axes in order: scans and scatters. */
    KERNEL_SEQUENCE,
    /*
     * One EXPR_MATMUL of two loads, summed over the inner axes; all other expressions, and all
     * stores, are its epilogue and do not vary along those. Any role may have no axis, or several.
     * On a GPU it is one cuBLAS call if ir/gemm.h finds one, as it must for f64.
     * On the CPU its second load may be of a quantized weight, as in OP_QUANTIZED_MATMUL.
     */
    KERNEL_MATMUL,
    /* Rows (outer) of dense keys (inner) in parameter 0, to their i64 order in parameter 1. */
    KERNEL_SORT,
    /*
     * OP_FFT, into parameter 0, on the CPU. Its two axes are the rows, even if there is one, and a
     * length with no prime factor above LARGEST_FFT_RADIX. It has a load of the real parts, and
     * one of the imaginary parts unless those are zeros.
     */
    KERNEL_FFT,
    /*
     * OP_WINOGRAD, into parameter 0, which is dense. Its axes are those of WinogradAxis, even where
     * one has the extent 1. Its loads are those of WinogradOperand.
     */
    KERNEL_WINOGRAD,
    /* On a GPU: independent loops, the `members`, side by side. It has their parameters in turn. */
    KERNEL_JOINED,
    /* Likewise independent matmuls that are the same cuBLAS call but for their addresses. */
    KERNEL_BATCHED,
    /* No expressions: `attention` says what it does. On the CPU, its axes count its scores. */
    KERNEL_ATTENTION,
    /* The runtime sums the one parameter over ranks, in place, between these two. They have no
       code. */
    KERNEL_ALL_REDUCE,
    KERNEL_AWAIT,
    /* No code either: the driver reads a size from the one parameter. No later launch passes it. */
    KERNEL_SIZE,
} KernelKind;

typedef enum {
    WINOGRAD_IMAGE,
    WINOGRAD_TILE_Y,
    WINOGRAD_TILE_X,
    WINOGRAD_OUT,
    WINOGRAD_TAP_Y,
    WINOGRAD_TAP_X,
    WINOGRAD_IN,
    WINOGRAD_AXES
} WinogradAxis;

/* Of each tile's first window, of the taps, and of the start of the dense, transformed taps. */
typedef enum { WINOGRAD_PIXELS, WINOGRAD_TAPS, WINOGRAD_TRANSFORMED } WinogradOperand;

typedef enum {
    AXIS_OUTER, /* in a matmul: a batch axis */
    AXIS_ROW,   /* an outer axis of a matmul along which its second operand stays the same */
    /*
     * On a GPU: rows of a matmul, or outer axes of a loop, that one block takes together, so that
     * EXPR_PIECE_REDUCE can fold over them. None varies at run time.
     */
    AXIS_PIECE,
    AXIS_COLUMN, /* one along which its first operand stays the same */
    AXIS_INNER,
} AxisRole;

/* No extent is 1, so a scalar kernel has no axes. They are ordered by role, then slowest first.
 * One that varies may be 0 or 1 at run time. */
typedef struct {
    Dim extent;
    AxisRole role;
} Axis;

/* offset + sum of strides[i] * the position on axis i, in elements. */
typedef struct {
    Dim offset;
    Dim strides[MAX_AXES];
} Affine;

/* An element of a parameter: `index`, plus `step` times an i64 expression unless that is -1. */
typedef struct {
    int param;
    Affine index;
    int dynamic;
    Dim step;
} Access;

typedef enum {
    EXPR_CONSTANT,    /* scalar */
    EXPR_INDEX,       /* the number access.index, as an i32 or i64 */
    EXPR_LOAD,        /* access */
    EXPR_ELEMENTWISE, /* op, args */
    /* args[0] if in [low, high). Otherwise 0, and it is written atomically to the i64 at access. */
    EXPR_CHECK,
    EXPR_REDUCE, /* fold of args[0] over all inner axes */
    EXPR_SCAN,   /* fold of args[0] over the inner points so far, this one included */
    /*
     * Fold of args[0] over the piece axes. A matmul's epilogue makes its passes over those axes. In
     * a loop it is only stored, when the whole piece is done: in pass `pass_count + 1`.
     */
    EXPR_PIECE_REDUCE,
    EXPR_MATMUL, /* sum of args[0] * args[1] over all inner axes; args[2] are int8's scales */
} ExprKind;

typedef struct {
    ExprKind kind;
    DType dtype;
    Op op;
    Fold fold;
    int arg_count;
    int args[3]; /* earlier expressions */
    Scalar scalar;
    Access access;
    Dim low, high;
    AxisSet axes; /* those along which it varies */
    /* The passes that end before it is known. A reduction with `passes` n is folded in pass n - 1.
     */
    int passes;
} Expr;

/* Unless it is dynamic, it writes no element twice, and varies along every outer axis. */
typedef struct {
    Access access;
    int value;
    Fold fold; /* with the element's old contents; FOLD_REPLACE but for scatters */
    int pass;  /* in which it is written; `pass_count` if it does not vary along an inner axis */
} Store;

typedef struct {
    DType dtype;
    bool is_read, is_written;
    int alignment; /* bytes that its address is a multiple of; on the CPU, the element's size */
} Param;

typedef struct Kernel {
    KernelKind kind;
    bool on_gpu;
    int axis_count;
    Axis axes[MAX_AXES];
    int pass_count;
    /* A bare matmul, attention or the optimizer's update may take subnormal numbers for zero. */
    bool may_flush;
    bool rounds_operands; /* of its matmul, from float32 to bf16 */
    bool is_sparse[2];    /* each of those operands is likely to be half zeros or more */
    bool descending;      /* for KERNEL_SORT */
    /* Likewise: nothing reads so many places at the start of each row's order, and at its end. */
    Dim unread[2];
    const AttentionKernel *attention;
    VEC(Param) params;
    VEC(Expr) exprs;
    VEC(Store) stores;
    VEC(struct Kernel *) members;
    int index;            /* in `Plan.kernels` */
    const char *name;     /* a unique C identifier that tells what it does and for which line */
    const Origin *origin; /* of its first launch */
} Kernel;

static inline bool kernel_is_collective(const Kernel *kernel) {
    return kernel->kind == KERNEL_ALL_REDUCE || kernel->kind == KERNEL_AWAIT;
}

static inline bool kernel_has_code(const Kernel *kernel) {
    return !kernel_is_collective(kernel) && kernel->kind != KERNEL_SIZE;
}

const char *kernel_kind_name(KernelKind kind);
AxisSet kernel_axes_of(const Kernel *kernel, AxisRole role);
/* The number of points on these axes. */
Dim kernel_points(const Kernel *kernel, AxisSet axes);
int64_t kernel_points_hint(const Kernel *kernel, AxisSet axes);
/* Whether any of its extents, indices or ranges is known only at run time. */
bool kernel_varies(const Kernel *kernel);
AxisSet affine_axes(const Affine *index);
/* The elements that an index visits, as a view with the kernel's axes. */
View affine_view(const Kernel *kernel, const Affine *index);
/* The one EXPR_MATMUL of a KERNEL_MATMUL. */
const Expr *kernel_matmul(const Kernel *kernel);
/* The form of that matmul's second operand on the CPU. */
Quantization kernel_quantization(const Kernel *kernel);
/* Its axis along which a quantized weight's columns follow each other, or -1 if it has none. */
int quantized_column_axis(const Kernel *kernel);

/* What one launch costs at the least, at the usual sizes. */
double kernel_flops(const Kernel *kernel);
double kernel_bytes(const Kernel *kernel);
