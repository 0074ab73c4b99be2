/* The tensors that a module keeps between calls. */
#pragma once

#include "frontend/tensor.h"

/* What holds for all that is inside a layer. */
typedef struct Settings {
    Device device;
    Span device_span;
    bool requires_grad;
    bool stays_in_eval;
    Span span; /* of the nearest declaration */
} Settings;

/* A parameter, a buffer, or state. */
typedef struct Stored {
    GlobalKind kind;
    Settings settings;
    Tensor *first;
    const char *name; /* these three are set once the tree is whole */
    Strings aliases;
    Global *global;

    const Function *entry; /* in which the rest were set */
    Tensor *current;
    const Value *loaded;
    bool is_read;      /* with gradients enabled */
    bool is_set_first; /* `requires_grad` was set before any such read */
    Span last_setting; /* of `requires_grad` */
} Stored;

static inline bool is_trainable(const Stored *stored) {
    return stored->kind == GLOBAL_PARAMETER && stored->settings.requires_grad;
}
