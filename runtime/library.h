/*
 * The C library of any model. The generated NAME_ functions forward to these; a NAME_model is an
 * MlrtHandle. Each returns 0, or 1 with a message in `mlrt_error`. None prints or exits.
 */
#pragma once

#include <stddef.h>

#include "runtime/abi.h"

/* The `mlower_options` of the generated header. */
typedef struct {
    size_t size;
    int threads; /* 0: the CPUs that the process may use */
    uint64_t seed;
} MlrtOptions;

typedef struct MlrtHandle MlrtHandle;

/* Like `mlrt_clone`, it gives a handle even when it fails, to ask for the message and to destroy.
 */
int mlrt_create(MlrtHandle **result, const MlrtOptions *options, const MlrtModel *model);

/* `name` is "infer" or an entry's. `outputs` has a place for each result, or NULL to skip it. */
int mlrt_infer(MlrtHandle *handle, const char *name, const void *const *inputs,
               void *const *outputs);
/* `inputs` has forward's arguments, then the targets by name. `loss` may be NULL. */
int mlrt_train_step(MlrtHandle *handle, const void *const *inputs, float *loss);

#define FUNCTION(result, name, parameters, manual) result mlrt_##name parameters;
#include "runtime/library.def"
