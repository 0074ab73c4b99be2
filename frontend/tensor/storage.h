/* What lies under a tensor: for the evaluator, and not for operations. */
#pragma once

#include "frontend/tensor.h"

/* The memory that aliases share. */
typedef struct Allocation {
    Value *latest;
    const Function *function; /* that its values are in */
    int64_t number;           /* in order of creation */
    struct Stored *stored;
    Guard guard;   /* under which it exists. A write under a stricter one is merged */
    bool is_empty; /* as `torch.empty` left it */
    bool is_declared;
    GlobalKind declared_kind; /* by `nn.Parameter` or `nn.Buffer` */

    /*
     * `x.to(device)` is x itself or a copy, depending on devices that may not be known yet. So
     * after a write to one of the allocations in such a family, the others cannot be read.
     */
    struct Family *family;    /* or NULL */
    int64_t family_writes;    /* how many of them this allocation has seen */
    VEC(struct Move *) moves; /* whose source is in it */

    /* Likewise, what two branches leave in a variable is one of their tensors, and here a copy. */
    struct Allocation *merged_from[2];
    VEC(struct Allocation *) merged_into;
    bool is_outdated;
    bool has_unsure_strides; /* in PyTorch they depend on the way taken */
} Allocation;

/* An allocation with one history of gradients. `detach` makes another over the same allocation. */
typedef struct Storage {
    Allocation *allocation;
    Value *value;
    const Value *seen; /* `allocation->latest` when `value` was last brought up to date */
    int version;       /* counts the writes that changed its history */
    bool is_data;      /* it came from `.data` */

    /*
     * A tensor in `Tracer.asked` has a storage of its own, which shows that of the tensor that it
     * came from through an OP_TRACK. Then `seen` and `version` are those of the parent.
     */
    struct Storage *parent; /* or NULL */
    int64_t owner;          /* that tensor's number */
    Value *track;
} Storage;

/* `ways[0]` if the condition holds, else `ways[1]`. Either may be NULL. */
typedef struct Choice {
    Dim condition;
    const Tensor *ways[2];
} Choice;

typedef enum { MOVE_OPEN, MOVE_STAYS, MOVE_COPIES } MoveOutcome;

/* `result = source.to(device)`, where the device of one of them was not known. */
typedef struct Move {
    Tensor *source, *result;
    Tensor as_moved; /* the source then */
    MoveOutcome outcome;
} Move;

/* A tensor at which gradients end. */
typedef struct Leaf {
    Value *value;  /* an OP_LOAD or an OP_TRACK, of all the storage */
    Tensor tensor; /* as it was when it became a leaf */
    Tensor *grad;  /* or NULL */
    Dim has_grad;  /* where it fails, `grad` is None, and may not have been computed */
    bool requires_grad;
} Leaf;

/* A value of `function`, which may be the setup, in the function that is being built. */
Value *value_here(Tracer *t, Value *value, const Function *function);
/* The contents, with their history even under `no_grad`. */
Value *tensor_peek(Tracer *t, const Tensor *x);
Tensor *tensor_detach(Tracer *t, const Tensor *x);
/* A contiguous tensor with the same contents, in an allocation of its own. */
Tensor *tensor_copy(Tracer *t, const Tensor *x);
/* Whether what may be its alias has been written, so that it cannot be read. */
bool tensor_is_stale(const Tensor *x);
/* The device that it is bound to, if that is plain already; else DEVICE_NONE. */
Device tensor_device(Tracer *t, const Tensor *x);
/* Holds it to that device from now on. */
void tensor_pin(Tracer *t, Tensor *x, const char *spelling);
_Noreturn void reject_parameter_write(Tracer *t, const struct Stored *parameter);
/* A parameter or a buffer, as the entry point finds it. */
Tensor *tensor_load(Tracer *t, struct Stored *stored);
/* All of the storage, as it is now. */
Value *storage_value(Tracer *t, Storage *storage);
/* Gives `x` another history over the same memory: `value`, which holds all of the storage. */
void tensor_set_history(Tracer *t, Tensor *x, Value *value);
/* The view that reads `x` from all of its storage, with the pair axis of a complex tensor. */
View stored_view(const Tensor *x);
/* `parameter.data = source`. */
void tensor_set_data(Tracer *t, Tensor *parameter, const Tensor *source);
/* The shape of a value that holds a tensor of this shape and type. */
Shape stored_shape(Shape shape, ScalarType dtype);

/* merges.c */

/* Under the builder's guard: `x` if the condition holds, else `y`. Either may be NULL for zeros. */
Tensor *tensor_merge(Tracer *t, Dim condition, Tensor *x, Tensor *y);
/* After a write to it, whatever a merge may have made an alias of it cannot be read. */
void outdate_merged(Allocation *written);

/* data_writes.c */

/* Before a write through `.data`. */
void note_data_write(Tracer *t, const Allocation *allocation);
/* Refuses a backward pass from these outputs that needs what such a write has replaced. */
void check_data_writes(Tracer *t, Values outputs);

/* leaves.c */

void add_leaf(Tracer *t, Tensor *x, Value *value);
/* `leaf.grad = grad`, under the builder's guard. NULL is None. */
void set_leaf_gradient(Tracer *t, Leaf *leaf, Tensor *grad);
void tensor_set_requires_grad(Tracer *t, Tensor *x, bool requires_grad);
/* Whether it has a gradient that `gradient_input` can give. `x` may be NULL. */
bool can_be_asked(Tracer *t, const Tensor *x);
/*
 * The value, of all the storage, whose gradient is that of `x`. If `x` has none of its own, it is
 * added to `Tracer.asked`, the function must be traced again, and this one stands in until then.
 */
Value *gradient_input(Tracer *t, const Tensor *x);
/* Whether a condition chose `x`, and the outputs use what it chose in another way too. */
bool is_choice_used_elsewhere(Tracer *t, Values outputs, const Tensor *x);

/* moves.c */

void note_move(Tracer *t, Tensor *result, Tensor *source);
/* Whether `requires_grad_()` on either side is to be called on the other too. */
bool shares_requires_grad(Tracer *t, const Move *move);
/* Lets the result's gradient flow to a source that has become a leaf since. */
void renew_move(Tracer *t, Move *move);
/* The tensor that `x` is in PyTorch, where a `.to(device)` that moves nothing returns its input. */
const Tensor *tensor_before_moves(Tracer *t, const Tensor *x);
/* That tensor's leaf, or NULL. */
Leaf *leaf_before_moves(Tracer *t, const Tensor *x);

/* Memory order; `order` lists the axes from the outermost to the innermost. */

/* A copy of `x` that is laid out in this order; `x` itself if it is already. */
Tensor *tensor_arrange(Tracer *t, Tensor *x, const int *order);
/* The order that PyTorch gives an elementwise result of these operands. */
void pointwise_order(Shape shape, int count, const Object *operands, int *order);
/* `result`, laid out as an elementwise function of `x` would be. */
Tensor *tensor_arrange_like(Tracer *t, Tensor *result, Tensor *x);
void channels_last_order(int rank, int *order);
bool tensor_has_order(const Tensor *x, const int *order);
/* Refuses a change to it that PyTorch would make twice in a step. */
void check_changed_once(Tracer *t, const struct Stored *stored);
