/* From the JSON tree to a program, with a section for each file that has a part in it. */
#pragma once

#include "frontend/evaluator/module.h"

/* An entry of `modules`. */
typedef struct {
    const Json *json;
    const Body *forward; /* or NULL */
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
} Description;

/* The model at one of the sizes. */
typedef struct {
    const Description *description;
    int size;
    const Scope *consts;
    Module *root;
    VEC(Stored *) stored; /* each once, in the order of their globals */
    bool is_whole;        /* no part of it has a mistake */
} Model;

/* schema.c */

/* `keys` are the known ones, between spaces. Reports the others, and is false if there are any. */
bool check_keys(Tracer *t, const Json *object, const char *keys, const char *what);
void expect_kind(Tracer *t, const Json *json, JsonKind kind, const char *what);
/* NULL when it is absent; fails when it is of another kind. */
const Json *optional_member(Tracer *t, const Json *object, const char *key, JsonKind kind);
const Json *required_member(Tracer *t, const Json *object, const char *key, const char *what);
/* A member that is an array of strings, or NULL. */
const Json *string_array(Tracer *t, const Json *object, const char *key);
const Body *expression_body(Tracer *t, const Json *string);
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

/* layer.c */

/* Checks and parses all of `modules`, used or not. */
void read_module_types(Tracer *t, Description *description);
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

/* entry.c */

/* Inference, evaluation and training, as far as the description and the size call for them. */
void trace_entries(Tracer *t, const Model *model);

/* inference.c */

/* The description without the keys that only training and evaluation use. */
const Json *without_training(Tracer *t, const Json *json);
/* For the error that ended the tracing: its help names `--inference`, if only training has it. */
void suggest_inference(Tracer *t, Diagnostic *error);
/* In a traced program: drops the outputs that are not kept, and the inputs that only they need. */
void keep_outputs(Tracer *t);

/* optimizers.c */

/* Adds the groups, and gives each trainable parameter its own. With a loss, adds the schedule. */
void read_optimizers(Tracer *t, const Model *model);
