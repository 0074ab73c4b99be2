/* The table of operations, expanded from ir/ops.def. */
#pragma once

#include "ir/type.h"

typedef enum {
#define OP(name, ...) OP_##name,
#define ELEMENTWISE OP
#include "ir/ops.def"
#undef ELEMENTWISE
#undef OP
} Op;

/* How far a program has come. Each stage rules some operations out. */
typedef enum {
    STAGE_TRACED,         /* as the frontend leaves it */
    STAGE_PLACED,         /* every value has a device */
    STAGE_DIFFERENTIATED, /* gradients are ordinary values */
    STAGE_LOWERED,        /* only what a kernel can hold */
    STAGE_SCHEDULED,      /* kernels and launches exist */
} Stage;

/* Which members of a value's `Attributes` an operation uses. */
typedef enum {
    FORM_NONE,
    FORM_PORT,
    FORM_GLOBAL,
    FORM_CONTROL,
    FORM_SCALAR,
    FORM_DATA,
    FORM_SITE,
    FORM_PIN,
    FORM_COPY,
    FORM_VIEW,
    FORM_RANGE,
    FORM_DIM,
    FORM_MESSAGE,
    FORM_MATMUL,
    FORM_WINDOW,
    FORM_ATTENTION,
    FORM_AXIS,      /* axis */
    FORM_FOLD_AXIS, /* axis, fold */
    FORM_FOLD_AXES, /* axes, fold */
    FORM_ORDER,     /* axis, descending */
    FORM_NORM,      /* axes, epsilon */
} AttributeForm;

typedef enum {
    TAKES_FLOATS = 1 << DT_F32 | 1 << DT_F64,
    TAKES_INTEGERS = 1 << DT_U8 | 1 << DT_I32 | 1 << DT_I64,
    TAKES_NUMBERS = TAKES_FLOATS | TAKES_INTEGERS,
    TAKES_BITS = TAKES_INTEGERS | 1 << DT_BOOL,
    TAKES_ANY = TAKES_FLOATS | TAKES_BITS,
} OperandTypes;

typedef enum { GIVES_SAME, GIVES_BOOL, GIVES_GIVEN } ResultType;

typedef struct {
    const char *name;
    int operands;
    AttributeForm form;
    Stage last_stage;
    bool is_elementwise;
    OperandTypes takes;
    ResultType gives;
    int cost;
} OpInfo;

const OpInfo *op_info(Op op);
bool op_from_name(const char *name, Op *op);

/* How a reduction, scan or scatter joins two elements. Bools take MAX and MIN, for any and all. */
typedef enum { FOLD_SUM, FOLD_PRODUCT, FOLD_MAX, FOLD_MIN, FOLD_REPLACE /* scatter alone */ } Fold;

const char *fold_name(Fold fold);
/* The elementwise operation and the starting value of any fold but FOLD_REPLACE. */
Op fold_op(Fold fold);
Scalar fold_identity(Fold fold, DType dtype);

/* An elementwise operation on constants. `operand` is the type of the last operand. */
Scalar op_evaluate(Op op, DType result, DType operand, const Scalar *args);
