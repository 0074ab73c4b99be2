/* The insides of the evaluator, with a section for each of its files. */
#pragma once

#include "frontend/operation.h"
#include "frontend/syntax/syntax.h"

typedef struct {
    const char *keyword; /* or NULL */
    Object value;
    Span span; /* of a layer's key; else nowhere */
} Argument;

typedef VEC(Argument) Arguments;

typedef struct Range {
    int64_t start, step, count;
    bool varies; /* then these two stand for `start` and `count` */
    Dim first, length;
} Range;

typedef struct Dict {
    Objects keys, values;  /* in the order of insertion */
    Table places;          /* from a key's bytes to an int */
    const Function *owner; /* the entry point that made it, and alone may change it */
    Guard guard;           /* under which it was made */
    bool is_merged;        /* as in Sequence */
} Dict;

/* One overload: a row, or a function of a .torch file. */
typedef struct {
    const char *name;
    const Body *body;
    Forms forms;
    Object (*run)(Tracer *t); /* NULL when the body has statements */
    int data;
} Definition;

/* All that one name stands for. */
typedef struct {
    const char *name; /* as messages show it: "F.relu", "view" */
    VEC(const Definition *) overloads;
    bool is_in_place, is_method, is_property;
} Overloads;

typedef struct Callable {
    const Overloads *overloads;
    bool is_bound;
    Object receiver;
} Callable;

static inline bool in_user_code(const Tracer *t) {
    return !t->at.frame || !t->at.frame->body->file;
}

/* object.c */

/* Like `describe`, but only the kind: "a tuple". */
const char *kind_name(Object x);
bool is_iterable(Object x);
int64_t length_of(Tracer *t, Object iterable);
Object item_at(Tracer *t, Object iterable, int64_t index);
/* These two also take a tensor or a range whose length varies. */
Dim varying_length_of(Tracer *t, Object iterable);
Object varying_item_at(Tracer *t, Object iterable, Dim index);
/* The items of any iterable, in a new list. */
Object list_of(Tracer *t, Object iterable);
Object new_range(Tracer *t, Range range);
/* Fails unless it is a fixed int. */
int64_t index_number(Tracer *t, Object index);
Range slice_range(Tracer *t, Object slice, int64_t length);
/* An index counted from the front; fails if it is out of range. */
int64_t wrap_index(Tracer *t, Object index, int64_t length);
Object subscript(Tracer *t, Object container, Object index);
void set_subscript(Tracer *t, Object container, Object index, Object value);
/* Fails unless this is a list that may be changed now. */
Sequence *mutable_list(Tracer *t, Object list);
/* Replaces `count` items from `start` on with all of `items`. */
void splice(Tracer *t, Sequence *list, int64_t start, int64_t count, const Sequence *items);

/* dict.c */

Object new_dict(Tracer *t);
Object *dict_find(Tracer *t, const Dict *dict, Object key); /* or NULL */
Object dict_get(Tracer *t, const Dict *dict, Object key);
void dict_set(Tracer *t, Dict *dict, Object key, Object value);
/* From another dictionary, or from pairs. */
void dict_update(Tracer *t, Dict *dict, Object source);
bool dicts_equal(Tracer *t, const Dict *x, const Dict *y);
/* Adds the items of a dictionary as keywords, as `f(**keywords)` does. */
void add_keywords(Tracer *t, Arguments *arguments, Object keywords);

/* arithmetic.c */

bool is_true(Tracer *t, Object x);
Object apply_unary(Tracer *t, Operator op, Object x);
Object apply_binary(Tracer *t, Operator op, Object x, Object y);
/* Lists a comparison, `//` or `%` of the user's on known numbers, for frontend/rows/. */
void note_decision(Tracer *t, Operator op, Object x, Object y);
/* `x op= y`, in place where Python's is. */
Object apply_update(Tracer *t, Operator op, Object x, Object y);
int64_t truncate_to_int(Tracer *t, double number);

/* schedule.c */

Object scheduled(Value *value);
/* A run-time number whose value is that of `x` or that of `y`. */
Object chosen_number(Tracer *t, Value *value, Object x, Object y);
Value *scheduled_value(Tracer *t, Object number);
Object scheduled_binary(Tracer *t, Operator op, Object x, Object y);
Object scheduled_choice(Tracer *t, Object condition, Object if_true, Object if_false);
Object scheduled_item(Tracer *t, Object sequence, Object index);

/* sizes.c */

/* Where an operand varies. */
Object varying_binary(Tracer *t, Operator op, Object x, Object y);
/* Whether Python has an int, though it may be held as a run-time number. */
bool is_whole_number(Object x);
/* Whether a whole number is true. */
Dim truth_of_size(Object x);
/* The floor, ceiling or whole part of a run-time number, if that is known to be a size. */
bool round_to_size(Object x, Op op, Object *result);
/* The lesser of two whole numbers for `<`, and else the greater. */
Object choose_extreme(Operator op, Object x, Object y);

/* contents.c */

/* `x.item()`. */
Object tensor_item(Tracer *t, Tensor *x);
/* A run-time number that has been rounded, as an int. */
Object whole_number(Tracer *t, Object number);
/* Python's truth of any object. */
Dim condition_of(Tracer *t, Object x);

/* paths.c */

/* The path that is being traced, with a copy of the frame's variables. */
Path current_path(Tracer *t);
void resume_path(Tracer *t, Path path);
/* Gives joined paths a plainer condition that the caller knows to equal theirs. */
void restate_path(Path *path, Dim condition, int count);
/* Both have `count` variables. If `other` has none, it takes in `into`, and elsewhere raises. */
void join_paths(Tracer *t, Path *into, Path other, int count);
/* The value of a variable that is SET or JOINED. */
Object variable_value(Tracer *t, const Variable *variable, const char *name);
/* `x if condition else y`. */
Object merge_objects(Tracer *t, Dim condition, Object x, Object y);
/* `x`, for use where the other way has raised: the run never gets that far. */
Object merge_with_nothing(Tracer *t, Dim condition, Object x);

/* optional.c */

/* The tensor where the condition holds, else None: plainly one of them wherever that is settled. */
Object optional_tensor(Tracer *t, Tensor *x, Dim is_there);
/* `x is y`, where either is an OBJ_OPTIONAL. */
Dim is_same_optional(Tracer *t, Object x, Object y);
/* Fails if it is an OBJ_OPTIONAL. */
void require_settled(Tracer *t, Object x);

/* partial_lists.c */

/* Under any guard. */
void append_to_list(Tracer *t, Object list, Object item);
/* Whether it is a list some of whose items may be missing. */
bool is_partial_list(Tracer *t, Object x);
/* Fails if it is one. */
void require_whole(Tracer *t, Object x);
/* The function that does this one's work on a partial list, or NULL. */
const Overloads *partial_list_form(const Tracer *t, const Overloads *overloads);

/* evaluate.c */

Scope *new_scope(Tracer *t, const Scope *outer);
void scope_set(Tracer *t, Scope *scope, const char *name, Variable variable);
Variable *scope_find(const Scope *scope, const char *name); /* or NULL */
Object evaluate(Tracer *t, const Node *node);
/* Whether a condition of the user's running body guards this place, and no `try_way` does yet. */
bool is_new_way(const Tracer *t);
/* Under a guard that is stricter than its statement's, as for `try_way`. False if it raises. */
bool try_evaluate(Tracer *t, const Node *node, Object *value);
/* Makes a node of the user's the current expression. */
void point_at_node(Tracer *t, const Node *node);
/* The truth of an expression, which is 0 or 1 wherever that is settled. */
Dim evaluate_condition(Tracer *t, const Node *node);

static inline Variable *frame_slot(const Tracer *t, int slot) {
    return &t->slots.items[t->at.frame->base + slot];
}

/* control_flow.c */

/* Enters a frame that has its `body`. Leave it by putting `t->at` back. */
void push_frame(Tracer *t, Frame *frame);
Object run_frame(Tracer *t);
/* The variables that the current frame has set, over the names that it saw. */
Scope *frame_variables(Tracer *t);
/* Runs a body that has no parameters. */
Object run_body(Tracer *t, const Body *body, const Scope *scope);

/* statements.c */

void point_at_statement(Tracer *t, const Statement *statement);
void run_update(Tracer *t, const Statement *statement);
void run_assert(Tracer *t, const Statement *statement);
/* Returns only if the `raise` is under a condition, and so becomes a run-time check. */
void run_raise(Tracer *t, const Statement *statement);
/* With `binds`, a tensor that goes to a variable gets a binding. */
void assign(Tracer *t, const Node *target, Object value, bool binds);
void bind_tensor(Tracer *t, const char *name, const Tensor *x);

/* attribute.c */

Object get_attribute(Tracer *t, Object owner, const char *name);
bool find_attribute(Tracer *t, Object owner, const char *name, Object *value);
void set_attribute(Tracer *t, Object owner, const char *name, Object value);
/* A name that is missing in ten places is one mistake. */
void abandon_if_reported(Tracer *t, const char *space, const char *name);
_Noreturn void reject_unknown_variable(Tracer *t, const char *name);

/* library.c */

/* `space` is "torch", "F", "Tensor", "list", "python", "private" and so on. NULL if not there.
 * With no `space`, the name is a dotted one. */
const Object *library_find(const Tracer *t, const char *space, const char *name);
Object new_method(Tracer *t, const char *name, const Body *body);
void library_offer(const Tracer *t, const char *space, NearMiss *search);
/* Whether PyTorch or Python has this name, be it in the library or not. */
bool is_real_name(const char *space, const char *name);

/* host_scalars.c */

/* Makes it a device conflict if the call has a CPU scalar where PyTorch takes none. */
void keep_host_scalars_apart(Tracer *t, const Definition *definition, Arguments arguments);

/* call.c */

Object call_object(Tracer *t, Object callee, Arguments arguments);
Object call_overloads(Tracer *t, const Overloads *overloads, Arguments arguments);
Arguments positional(Tracer *t, int count, const Object *values);
Arguments with_receiver(Tracer *t, Object receiver, Arguments arguments);
/* Writes an operation's result into `target`, as `add_` does. */
void write_in_place(Tracer *t, Object target, Object result);

/* bind.c */

/* The keywords that an operation takes without listing them. */
typedef struct {
    Object out, device, requires_grad;
} Extras;

/* Fills the current frame's parameters, or fails with the reason. */
void bind_arguments(Tracer *t, Arguments arguments);
/* Enters `frame` for the first overload that takes these arguments, or fails with the reason. */
const Definition *bind_overload(Tracer *t, const Overloads *overloads, Arguments arguments,
                                Frame *frame, Extras *extras);

/* convert.c */

/* From a string, a GPU's number or a device. */
Object to_device(Tracer *t, Object device);
Tensor *tensor_place(Tracer *t, Tensor *x, Object device, const char *spelling);
/* Reads "cpu", "cuda" or "cuda:N", or fails. */
Device parse_device(Tracer *t, const char *name);

/* math.c */

/* An argument that is a real number, known now or scheduled. */
Object real_arg(Tracer *t, const char *name);

/* indexing.c */

/* `x[index] op= y`. */
void tensor_index_update(Tracer *t, Tensor *x, Object index, Operator op, Object y);

/* The evaluator's own families of rows. */
extern const Operation builtin_operations[], math_operations[], module_operations[],
    conversion_operations[], tensor_operations[], dict_operations[], iterator_operations[],
    gradient_operations[], custom_gradient_operations[], partial_list_operations[],
    step_operations[], checkpoint_operations[];
