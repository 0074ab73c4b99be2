/* From the JSON tree to a program, with a section for each file that has a part in it. */
#pragma once

#include "frontend/evaluator/gradients.h"

/* An entry of `modules`. */
typedef struct {
    const Json *json;
    const Body *forward, *backward; /* or NULL */
    Table methods;                  /* of Object */
    Strings method_names;
    bool is_broken;
    const Module *instance; /* the last one, or NULL */
    Table matched_patterns; /* of `init`, in any instance */
} ModuleType;

typedef struct {
    const Json *json;
    const Json *consts; /* after `--set`; or NULL */
    Table module_types;
    const Body *loss; /* or NULL */
    bool has_broken_loss;
    const Body *train_step; /* or NULL */
    Table entry_bodies;     /* by name, those that have no mistake */
} Description;

/* The model at one of the sizes. */
typedef struct {
    const Description *description;
    int size;
    const Scope *consts;
    const Scope *usual_consts; /* with the usual value of each size */
    Module *root;
    VEC(Stored *) stored;      /* each once, in the order of their globals */
    VEC(Optimizer) optimizers; /* at the first size */
    bool has_optimizers;       /* all of them could be read */
    bool is_whole;             /* no part of it has a mistake */
    /* For the probe of probe.c alone. */
    int64_t probe_rows;
    int64_t literal_rows; /* the first size that those replace in shapes, if no const gives it */
    const Function *stand_in; /* a real inference: inputs like its outputs take forward's place */
    int64_t stand_in_rows;
} Model;

/* description.c */

/* For a name that is none of the consts. `where` says who names it. */
_Noreturn void reject_const(Tracer *t, const Json *consts, const char *name, Span span,
                            const char *where);

/* sizes.c */

/* Sets the program's sizes, from a Model whose consts have their declared values. */
void read_sizes(Tracer *t, void *pointer);
/* Sets the consts that `sizes` names to their values at this one. */
void define_sizes(Tracer *t, Scope *consts, int size);

/* schema.c */

/* `keys` are the known ones, between spaces. Reports the others, and is false if there are any. */
bool check_keys(Tracer *t, const Json *object, const char *keys, const char *what);
void expect_kind(Tracer *t, const Json *json, JsonKind kind, const char *what);
/* NULL when it is absent; fails when it is of another kind. */
const Json *optional_member(Tracer *t, const Json *object, const char *key, JsonKind kind);
const Json *required_member(Tracer *t, const Json *object, const char *key, const char *what);
/* A member that is an array of strings, or NULL. */
const Json *string_array(Tracer *t, const Json *object, const char *key);
/* Parses the member `body`. `parameters` may be NULL. */
const Body *required_body(Tracer *t, const Json *object, const Json *parameters, const char *what);
const Body *expression_body(Tracer *t, const Json *string);
/* A loss or a metric: an expression, or a list of statements. */
const Body *scalar_body(Tracer *t, const Json *json, const char *what);
/* A string is an expression, and an array a tuple. Leaves errors pointing at the value. */
Object evaluate_json(Tracer *t, const Json *json, const Scope *scope);
bool evaluate_flag(Tracer *t, const Json *json, const Scope *scope);
int64_t evaluate_int(Tracer *t, const Json *json, const Scope *scope);
double evaluate_real(Tracer *t, const Json *json, const Scope *scope);
ScalarType read_dtype(Tracer *t, const Json *json);
Device read_device(Tracer *t, const Json *json, const Scope *scope);
/* Adds the members of `object` that `scope` lacks, each after those that it mentions. */
void define_names(Tracer *t, Scope *scope, const Json *object);

/* Declares `member` as each member or item of a JSON value that may be NULL. */
#define JSON_EACH(member, json)                                                                    \
    for (const Json *const *member##_at = (json) ? (json)->items.items : NULL, *(member);          \
         member##_at && member##_at < (json)->items.items + (json)->items.count &&                 \
         ((member) = *member##_at);                                                                \
         member##_at++)

/* module_types.c */

/* Checks and parses all of `modules`, used or not. */
void read_module_types(Tracer *t, Description *description);

/* layer.c */

/* Sets `model->root`, with initial values in the setup function. */
void make_layers(Tracer *t, Model *model);

/* initial_values.c */

/* What a module's definition does to its whole tree, once that is made. */
void apply_ties(Tracer *t, Module *module, const Json *ties);
/* Enters the patterns that match a parameter in `matched`. */
void apply_init(Tracer *t, Module *module, const Json *init, Table *matched);
void convert_module(Tracer *t, Module *module, ScalarType dtype);
/* Names each stored tensor and gives it a global; `declared` is the model at the first size. */
void declare_globals(Tracer *t, Model *model, const Model *declared);
/* Adds to the program's entry points for initial values. */
void store_initial_values(Tracer *t, const Model *model);

bool matches_pattern(Tracer *t, const char *pattern, const char *name);
/* For a name that is none of the module's parameters: the nearest that is, or the first few. */
const char *parameter_help(Tracer *t, const Module *module, const char *name);

/* ports.c */

/* What an entry point of the model is given. */
typedef struct {
    const Model *model;
    const Json *inputs; /* or NULL */
    const Json *entry;  /* the one of `entries` that it belongs to, or NULL */
    VEC(Port) ports;
} Interface;

/* Forward's inputs, in its order, then the targets. */
Interface read_interface(Tracer *t, const Model *model);
/* The inputs of one of `entries`, in alphabetical order. */
Interface read_entry_interface(Tracer *t, const Model *model, const Json *entry);
/* Adds an input to the function that is being built. */
Object add_input(Tracer *t, const Port *port);
/* Adds them all, and gives their names over the consts. */
Scope *add_inputs(Tracer *t, const Interface *interface);
/* Adds each tensor of `result` to `names`, and to the outputs if this is inference or a probe. */
void name_outputs(Tracer *t, const Model *model, const Json *outputs, Object result, Scope *names,
                  const char *what);
/* Adds an f64 output. One called `loss` must be a float tensor. */
void output_scalar(Tracer *t, const char *name, Object x, const char *what);

/* entry.c */

/* Inference, evaluation, training and `entries`, as far as the description and the size have them.
 */
void trace_entries(Tracer *t, const Model *model);
/* Runs statements that see the root as `self`. The frame stays, and errors point at the result. */
Object run_statements(Tracer *t, const Model *model, Frame *frame, const Json *json);
/* Runs forward and then the loss, which it gives. `names` gets all that the metrics see. */
Object run_model_and_loss(Tracer *t, const Interface *interface, const Scope **names);
/* Evaluation, with forward's outputs before its own; or else this one of `entries`. */
void trace_for_probe(Tracer *t, const Model *model, const Json *entry);

/* probe.c */

/* Gives a port the rows that the model's probe has, if it is one. */
void apply_probe_rows(const Model *model, Port *port);
/* What forward would return, for a model with a `stand_in`. */
Object add_stand_ins(Tracer *t, const Model *model);
/* Prepares inference and evaluation for short batches, and the metrics to cover all rows. */
void follow_rows(Tracer *t, const Model *models);

/* training.c */

/* All of ENTRY_TRAIN but its stores: `train_step`, or else forward, loss, backward and update. */
void trace_step(Tracer *t, const Interface *interface);

/* inference.c */

/* The description without the keys that only training uses; for `--inference`, evaluation too. */
const Json *without_training(Tracer *t, const Json *json);
/* For the error that ended the tracing: its help names `--inference`, if only training has it. */
void suggest_inference(Tracer *t, Diagnostic *error);
/* In a traced program: drops the outputs that are not kept, and the inputs that only they need. */
void keep_outputs(Tracer *t);

/* hyperparameters.c */

/* Whether the value uses `step`, `epoch` or `total_steps`. */
bool names_counter(Tracer *t, const Json *json, const Scope *consts);
/* A number in the setting's range. For a beta, `json` is the pair. */
Object evaluate_setting(Tracer *t, const Json *json, const Scope *scope, Hyper hyper);
/* The same with the counters in scope, so that it may be a number of run time. */
Object evaluate_schedule(Tracer *t, const Json *json, const Scope *consts, Hyper hyper);

/* optimizers.c */

/* Adds the groups, and gives each trainable parameter its own. Adds the schedule. */
void read_optimizers(Tracer *t, Model *model);
