/* Gradients and training steps as statements meet them, with a section for each file. */
#pragma once

#include "frontend/evaluator/module.h"

/* gradients.c */

/* `loss.backward()`, but with no complaint if the loss has no gradient. */
void accumulate_gradients(Tracer *t, Tensor *loss);
/* Sets `requires_grad`, `grad` or a parameter's `data`. False for any other attribute. */
bool set_gradient_attribute(Tracer *t, Tensor *x, const char *name, Object value);
/* Fails outside `train_step`. */
void require_step(Tracer *t);

/* custom_gradient.c */

/* Runs the current frame: the forward of a module that has a `backward`. */
Object run_with_own_gradient(Tracer *t);

/* step.c */

typedef struct {
    Stored *parameter;
    int group;
} Optimized;

typedef struct Optimizer {
    const Json *name; /* or NULL */
    VEC(Optimized) parameters;
    bool is_stepped;
} Optimizer;

/* One step of the group for this parameter. False if that has no gradient, and is left alone. */
bool update_parameter(Tracer *t, Optimized optimized);
