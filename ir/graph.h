/* The graph IR: a program is a few entry points, in pure SSA, over one set of globals. */
#pragma once

#include "ir/attention.h"
#include "ir/context.h"
#include "ir/op.h"
#include "ir/optimizer.h"
#include "ir/packing.h"

typedef struct Value Value;
typedef struct Function Function;
typedef struct Program Program;
typedef VEC(Value *) Values;
typedef VEC(Function *) Functions;

typedef enum {
    GLOBAL_PARAMETER,
    GLOBAL_BUFFER,
    GLOBAL_STATE,
    GLOBAL_OPTIMIZER, /* `fc.weight.exp_avg`, `fc.weight.step` */
    GLOBAL_GRADIENT,  /* `fc.weight.grad`: the sum between ENTRY_ACCUMULATE and ENTRY_UPDATE */
    GLOBAL_DERIVED,   /* computed from the weights by ENTRY_PREPARE */
    GLOBAL_TOTAL,     /* a sum over the batches that ENTRY_EVAL has seen, for a metric */
    GLOBAL_RANGES,    /* of the values in an entry point's last call, for `--debug` */
    GLOBAL_PACKED,    /* `fc.weight.values`, `fc.weight.scales`: a parameter, as it is packed */
} GlobalKind;

/* A tensor that outlives a call. It is stored in row-major order. */
typedef struct Global {
    const char *name; /* the `state_dict` name */
    Strings aliases;  /* the other names of a tied parameter */
    GlobalKind kind;
    Type type;
    bool is_complex; /* complex64 to users; the last axis is the pair */
    Device device;
    Span span;        /* its declaration */
    Span device_span; /* the `device` key that placed it; nowhere if it follows the home device */
    int group;        /* the first optimizer group that holds this parameter, else -1 */
    bool needs_file;  /* its initial value is `torch.empty` */
    int size;         /* for state: the one of `Program.sizes` that it belongs to */
    int index;        /* in `Program.globals` */
    int64_t offset;   /* in its region; set by the memory pass */
    /* Of a parameter that inference keeps packed, or NULL. Its room holds one form at a time. */
    const Packing *packing;
    /* A GLOBAL_PACKED lies in this parameter's room, so many bytes in. */
    const struct Global *owner;
    int64_t owner_offset;
} Global;

/* How the values that several batches or ranks give for a scalar output become one. */
typedef enum { MERGE_MEAN, MERGE_MIN, MERGE_MAX, MERGE_LAST, MERGE_NONE } Merge;

/* An input or an output of an entry point. */
typedef struct {
    const char *name;
    Type type;
    bool is_complex;
    bool is_target;
    bool has_rows; /* its first axis may hold padding; see `Function.padded_rows` */
    Device pin;    /* an input's `device`, else DEVICE_NONE */
    Span span, pin_span;
    bool has_range;
    double low, high;
    Merge merge;
    bool is_watched; /* for the log: a value's sums; its minimum and maximum are the next outputs */
} Port;

/* Scalars that the runtime sets before a call. Every device has them, so they are free values. */
typedef enum {
    CONTROL_SEED,           /* i64 */
    CONTROL_BATCH,          /* i64: the batch's number in the run, for random numbers */
    CONTROL_STEP,           /* i64, from 0 */
    CONTROL_EPOCH,          /* i64, from 0 */
    CONTROL_TOTAL_STEPS,    /* i64 */
    CONTROL_LR_SCALE,       /* f64 */
    CONTROL_GRADIENT_SCALE, /* f64: one over the number of accumulated batches */
    CONTROL_PADDING,   /* i64: how many of `Function.padded_rows` are copies of the last real one */
    CONTROL_OVERRIDES, /* f64 [groups, OVERRIDE_COUNT], in a library: below 0 where none is set */
    CONTROL_COUNT
} Control;

/* The settings of an optimizer group that a library's caller may replace between steps. */
typedef enum { OVERRIDE_LR, OVERRIDE_MOMENTUM, OVERRIDE_COUNT } Override;

enum { MAX_WINDOW_RANK = 3 };

typedef struct {
    int64_t stride[MAX_WINDOW_RANK], dilation[MAX_WINDOW_RANK];
    int64_t pad_before[MAX_WINDOW_RANK], pad_after[MAX_WINDOW_RANK];
    int64_t groups;
} Window;

/* The `spelling` of the copy that brings the host a number from data. */
#define WAIT_SPELLING ".item()"

typedef union {
    int port; /* in the function's `inputs` or `outputs` */
    struct {
        Global *global;
        int group; /* of an OP_UPDATE */
    };
    Control control;
    Scalar scalar;
    const void *data; /* dense, row-major */
    uint64_t site;    /* equal sites draw equal numbers */
    struct {
        Device device;        /* DEVICE_NONE when a second operand gives it */
        const char *spelling; /* for messages: ".cpu()", "device=", "torch.DoubleTensor" */
    } pin;
    bool is_scalar_copy; /* one that placement may add in silence */
    struct {
        Dim offset, strides[MAX_RANK];
    } view;
    struct {
        Dim low, high;
    } range;
    Dim dim;
    const char *message;
    struct {
        int batch_rank, inner_rank;
    } matmul;
    Window window;
    Attention attention;
    struct {
        int axis;
        AxisSet axes;
        Fold fold;
        bool descending;
        double epsilon;
    };
} Attributes;

struct Value {
    Op op;
    int id; /* its place in `Function.values`, except while a rewrite is under way */
    int arg_count;
    Device device;
    Value **args;
    Type type;
    Attributes attr;
    const Origin *origin; /* never NULL */
    /* Where it fails, the value is not computed. It implies the guards of the operands, except
     * those of an OP_MERGE. */
    Guard guard;
};

/* A name that users know a value by: `blocks.0.forward.q`, `fc.weight.grad`. */
typedef struct {
    const char *name;
    Value *value;
    Span span;
    bool is_complex;
    bool has_rows;      /* as a Port's; known only if it is watched */
    const char *reason; /* why it is on its device; set by the passes */
} Binding;

typedef enum {
    /* Made by the frontend. */
    ENTRY_INIT,  /* stores the initial values of parameters and buffers */
    ENTRY_RESET, /* stores the initial values of all state */
    ENTRY_INFER, /* for each size: inputs to outputs */
    ENTRY_EVAL,  /* for each size: outputs are the loss, if there is one, then the metrics */
    ENTRY_TRAIN, /* output 0 is the loss; the passes expand its gradients and updates */
    /* Made by the passes. */
    ENTRY_INIT_OPTIMIZER,
    ENTRY_ACCUMULATE, /* as ENTRY_TRAIN, but adds to the gradient globals in place of updating */
    ENTRY_UPDATE,     /* applies the gradient globals, and zeroes them */
    ENTRY_PREPARE,    /* stores the derived globals, after the weights have changed */
    ENTRY_RATES,      /* for a program's log: the list of the groups' learning rates, on the CPU */
    /* Made by the frontend, and inlined by the passes. */
    ENTRY_SCHEDULE, /* f64 scalars: each group's learning rate, then its SCHEDULED settings */
    ENTRY_COUNT
} EntryKind;

typedef enum {
    ENTRY_INFERS = 1 << 0,        /* it runs forward in evaluation mode */
    ENTRY_TRAINS = 1 << 1,        /* it is needed only to train */
    ENTRY_RUNS_BACKWARD = 1 << 2, /* output 0 is the loss of a batch */
    ENTRY_ENDS_STEP = 1 << 3,     /* it updates the parameters */
    ENTRY_GIVES_SCALARS = 1 << 4, /* each output is an f64, or a short list of them */
} EntryFlag;

/* The values that a size may take, both ends included. A listed size has a range of one value. */
typedef struct {
    int64_t min, max, usual;
} SizeRange;

/* One for each of `Program.size_names`. */
typedef VEC(SizeRange) SizeRanges;

/* A condition on sizes that stops the run, as soon as its symbols are known, unless it holds. */
typedef struct {
    Dim condition;
    const char *message;
    const Origin *origin;
    bool compares; /* the message is followed by the values of these two */
    Dim left, right;
} SizeCheck;

/* What the description's Python made of two numbers: see frontend/rows/decisions.c. */
typedef struct {
    Span span;
    Op op; /* OP_EQ, OP_LT, OP_LE, OP_REM, or OP_DIV that is rounded down */
    double x, y;
} Decision;

struct Function {
    Program *program;
    const char *name; /* that of its kind, unless the description names it */
    EntryKind kind;
    int flags;
    int size;            /* in `Program.sizes`, whose state it uses; 0 unless it has ENTRY_INFERS */
    SizeRanges ranges;   /* the part of that size's ranges that it serves; empty for all of them */
    int64_t padded_rows; /* those of its batch, if padding a short one changes no result; or 0 */
    int64_t too_few_rows; /* a batch with at most so many of those is not padded */
    /* Batches add to the same totals if they agree in this number, and in these named sizes. */
    int64_t total_set, sizes_in_totals;
    bool keeps_reductions;   /* while it is traced: even over one element, which may be one row */
    VEC(Decision) decisions; /* of its trace */
    /* Forward's inputs in its order, then the targets by name. Unused ones are listed too. */
    VEC(Port) inputs;
    VEC(Port) outputs;
    Values values; /* each after its operands */
    int id_limit;  /* above every id in use */
    VEC(Binding) bindings;
    VEC(SizeCheck) size_checks;
    int data_size_count; /* its symbols from data, whose slots follow those of the named sizes */
    const struct Gauges *gauges; /* with `--debug` */
    struct Schedule *schedule;   /* from STAGE_SCHEDULED on */
};

/* What the picture of a device conflict shows of a traced value. */
typedef struct {
    Device device;
    bool is_on_chain; /* from a pin or a global to the meeting */
    bool is_meeting;  /* its operands are on different devices */
} ConflictMark;

typedef struct {
    const char *name;
    double value;
} Setting;

struct Program {
    Context *ctx;
    const char *name; /* a C identifier */
    Stage stage;
    Device home;
    Span home_span; /* the `device` key; nowhere if the default or a flag gave it */
    VEC(Global *) globals;
    Strings layers;     /* the paths of the built-in layers, to know another model's weights by */
    bool needs_weights; /* the initial values must not be run or trained unasked */
    VEC(Setting) adapter_settings; /* which a PEFT adapter must have been made with */
    Functions functions;
    Strings size_names;
    VEC(SizeRanges)
    sizes; /* each has its own state; the first, always there, is the declared one */
    VEC(OptimizerGroup) groups;
    bool is_distributed;   /* gradients are summed over ranks */
    bool is_foreach;       /* set by the check of the groups */
    bool has_written_step; /* ENTRY_TRAIN is `train_step`, so it cannot be cut in two */
    bool clips;
    double clip_norm;
    Span clip_span;
    /* Where placement has failed: the first entry point with a conflict, and its marks by id. */
    const Function *conflicting;
    const ConflictMark *conflict_marks;
    struct Plan *plan; /* from STAGE_SCHEDULED on */
};

Program *program_create(Context *ctx, const char *name, Device home);
Global *program_add_global(Program *program, const char *name, GlobalKind kind, Type type,
                           Device device);
Function *program_add_function(Program *program, EntryKind kind, int size);
/* The first of its kind, which is the built-in one. NULL when the program has none. */
Function *program_function(const Program *program, EntryKind kind, int size);
void program_remove_function(Program *program, Function *function);
SizeRanges function_ranges(const Function *function);
/* A new symbol, for an OP_SIZE under this guard to set. */
Dim add_data_size(Function *function, SizeRange range, Guard guard);
/* The id of the last OP_SIZE at which a size check may cut a call short; or -1. */
int last_checked_size(const Function *function);

static inline bool global_is_quantized(const Global *global) {
    return global->packing && global->packing->form != QUANTIZE_NONE;
}

/* Whether it is one of the description's `entries`. */
bool is_named_entry(const Function *function);

static inline const Target *target_of(const Function *function, const Value *value) {
    return &function->program->ctx->targets[value->device];
}

const char *entry_name(EntryKind kind);
const char *stage_name(Stage stage);
const char *global_kind_name(GlobalKind kind);
const char *control_name(Control control);
Type control_type(const Program *program, Control control);

/* The view of an OP_VIEW, or the part that an OP_INSERT replaces. */
View value_view(const Value *value);
/* What an OP_SECOND_RESULT of this value gives. */
Type second_result_type(const Value *value);
/* Whether its shape, or the elements that it takes from its operands, follow a size. */
bool value_varies(const Value *value);
/* What the value is wherever the guard holds: itself, or the way of a merge that is then chosen. */
Value *value_under(Value *value, Guard guard);
/* Whether it is an OP_CONSTANT that equals `number`. */
bool value_is_constant(const Value *value, double number);

/* The value of rank 0 that `value` broadcasts, or else `value`. */
static inline const Value *without_broadcast(const Value *value) {
    return value->op == OP_VIEW && value->args[0]->type.shape.rank == 0 ? value->args[0] : value;
}

/* As in PyTorch, a zero-dimensional CPU tensor joins an elementwise operation on any device. */
static inline bool may_join_from_host(const Value *user, const Value *operand) {
    return op_info(user->op)->is_elementwise && without_broadcast(operand)->type.shape.rank == 0;
}

static inline bool value_is_attention(const Value *value) {
    return op_info(value->op)->form == FORM_ATTENTION && value->op != OP_MAY_ATTEND;
}

/* A sink that runs wherever its operand is, and so asks for no device. */
static inline bool value_follows_operand(const Value *value) {
    return value->op == OP_OUTPUT || value->op == OP_ASSERT || value->op == OP_SIZE;
}

static inline bool value_is_sink(const Value *value) {
    return value_follows_operand(value) || value->op == OP_STORE;
}
