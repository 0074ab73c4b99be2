/* Layers once they are made: a tree of modules, with the tensors that they keep. */
#pragma once

#include "frontend/evaluator/evaluator.h"
#include "frontend/tensor/stored.h"

typedef struct {
    const char *name;
    Variable variable;
    Stored *stored;        /* in place of a value */
    bool is_argument;      /* a layer that it holds is not a part of the tree */
    bool is_alias;         /* `tie` put it here */
    const Function *entry; /* for an attribute that forward adds: where it can be seen */
} Member;

/* A built-in layer. */
typedef struct Class {
    const char *name;
    const struct Class *base;
    Table members; /* of Object: methods and constants */
} Class;

typedef struct Module {
    enum { MODULE_OWN, MODULE_BUILT_IN, MODULE_LIST, MODULE_SEQUENTIAL } kind;
    const char *type; /* "Linear" */
    const char *path; /* "blocks.0"; NULL for a layer that a statement made */
    Span span;
    Span result_span;     /* of what its forward last returned */
    const Class *class;   /* of a built-in one */
    const Body *forward;  /* of the description's own, or NULL */
    const Body *backward; /* likewise */
    const Table *methods; /* likewise; of Object */
    Strings method_names;
    const Scope *scope;
    VEC(Member *) members;
    Table member_table;
    Table missing_attributes; /* that `hasattr` or `getattr` did not find */
    bool stays_in_eval;
    bool is_under_construction;
    bool is_broken; /* its definition has a mistake, which has been reported */
} Module;

typedef struct {
    const char *name; /* from the module that was asked */
    Member *member;
} NamedMember;

typedef VEC(NamedMember) NamedMembers;

#define MODULE_OBJECT(x) ((Object){.kind = OBJ_MODULE, .module = (x)})

static inline bool is_module_list(Object x) {
    return x.kind == OBJ_MODULE &&
           (x.module->kind == MODULE_LIST || x.module->kind == MODULE_SEQUENTIAL);
}

Module *new_module(Tracer *t, const char *type);
Module *new_module_list(Tracer *t, bool is_sequential);
/* Finds the member of this name, or adds an unset one. That takes the name from an argument. */
Member *module_member(Tracer *t, Module *module, const char *name);
void add_argument(Tracer *t, Module *module, const char *name, Variable value);
void module_append(Tracer *t, Module *list, Object layer);
/* Makes the member a parameter, a buffer or state, under the current settings. */
void make_stored(Tracer *t, Member *member, GlobalKind kind, const Tensor *first);
Module *member_layer(const Member *member); /* NULL unless it is a layer of the tree */
/* Its own first, then its layers', as in a `state_dict`. */
NamedMembers stored_members(Tracer *t, const Module *module);
/* "blocks.0" and "qkv" give "blocks.0.qkv"; an empty path gives the name. */
const char *join_path(Tracer *t, const char *path, const char *name);
/* For messages: its path, or its type if it has none. */
const char *module_name(const Module *module);

/* What it holds in the function that is being built. */
Tensor *stored_tensor(Tracer *t, Stored *stored);
/* Its parameters, or else its buffers and state, each once and under its first name. */
NamedMembers distinct_members(Tracer *t, const Module *module, bool wants_parameters);

bool find_module_attribute(Tracer *t, Module *module, const char *name, Object *value);
/* What forward sets lasts for one call, so it cannot be what another has looked for in vain. */
void note_missing_attribute(Tracer *t, Module *module, const char *name);
void set_module_attribute(Tracer *t, Module *module, const char *name, Object value);
/* Fails unless `x` can take the place of a buffer or of state. */
void check_replacement(Tracer *t, const Stored *stored, Object x);

const Object *class_member(const Class *class, const char *name); /* or NULL */
/* The parameters of a method, `self` among them; NULL if the class has no such method. */
const Body *class_method_body(const Class *class, const char *name);
Module *construct(Tracer *t, const Class *class, Arguments arguments);
Object call_module(Tracer *t, Module *module, Arguments arguments);
/* One of the `methods` of a description's own module. */
Object call_method(Tracer *t, Module *module, const Definition *method, Arguments arguments);
