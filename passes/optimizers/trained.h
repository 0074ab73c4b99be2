/* What the two large parts of the `optimizers` pass share. */
#pragma once

#include "passes/optimizers/factors.h"
#include "passes/optimizers/sparse.h"

/* A parameter in a group that updates it. */
typedef struct Trained {
    Global *parameter;
    int group;
    bool is_conditional;             /* the number of its updates may differ from step to step */
    Global *states[MOST_STATES + 1]; /* if so, the last one counts them */
    int state_count;
    struct Trained *next; /* the same parameter in another group */

    /* In the default step: its gradients so far, and if it is conditional, whether it has any. */
    Global *sum, *flag;

    /* These are for the entry point that is being expanded. */
    int update_count, updates_done;
    Value *state_values[MOST_STATES + 1];
    const SparseGradient *sparse; /* or NULL */
    Value *clip_factor;           /* a scalar, or NULL */
    /* Scalars: what a sparse update on the CPU would make of zeros in a row that it leaves out. */
    Value *idle_weight, *idle_states[MOST_STATES];
    Value *has_gradient; /* a bool, if other batches or ranks have a say in that; else NULL */
} Trained;

typedef struct {
    Program *program;
    Arena *arena;
    const Function *schedule;
    VEC(Trained *) trained; /* in the order of their first updates */
    Trained **of_global;
    Origin *origins; /* by group, and last the clipping's */

    /* These are for the entry point that is being expanded. */
    FactorCache factors;
    Values unclipped; /* its OP_UPDATEs, until their gradients are clipped */
    Value **clipped;  /* then the gradient of the next one */
} Optimizers;

static inline Builder builder_for(const Optimizers *o, Function *function, const Trained *t) {
    return (Builder){function, &o->origins[t->group], .device = t->parameter->device};
}

/* optimizers.c */

/* A global of the parameter's type, or a scalar, on its device. */
Global *add_beside(Optimizers *o, const Global *parameter, const char *name, GlobalKind kind);
Global *add_scalar_beside(Optimizers *o, const Global *parameter, const char *name, GlobalKind kind,
                          DType dtype);
void expand_step(Optimizers *o, Function *function);

/* idle_rows.c */

/* Beside a sparse update, works out what a dense one would do to the other rows. */
void update_idle_row(Optimizers *o, Builder *b, Trained *t, const Factors *factors);
/* Ends a step by making those rows NaN where that has. `gate` may be NULL. */
void spoil_idle_rows(Optimizers *o, Function *step, Value *gate);

/* halves.c */

/* Adds an ENTRY_ACCUMULATE for each variant of the default step, and the one ENTRY_UPDATE. */
void add_halves(Optimizers *o, Functions steps);
/* Makes a default step update each parameter for which any rank has a gradient. */
void update_for_all_ranks(Optimizers *o, Function *step);
