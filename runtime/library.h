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

/* Both give a handle even when they fail, to ask for the message and to destroy. */
int mlrt_create(MlrtHandle **result, const MlrtOptions *options, const MlrtModel *model);
int mlrt_clone(MlrtHandle **copy, const MlrtHandle *original);

/* `inputs` has forward's arguments, and `outputs` a place for each result, or NULL to skip it. */
int mlrt_infer(MlrtHandle *handle, const void *const *inputs, void *const *outputs);
/* `inputs` has forward's arguments, then the targets by name. `loss` may be NULL. */
int mlrt_train_step(MlrtHandle *handle, const void *const *inputs, float *loss);

int mlrt_load_weights(MlrtHandle *handle, const char *path);
int mlrt_save_weights(MlrtHandle *handle, const char *path);
int mlrt_load_checkpoint(MlrtHandle *handle, const char *path);
int mlrt_save_checkpoint(MlrtHandle *handle, const char *path);
int mlrt_get(MlrtHandle *handle, const char *name, void *data, size_t bytes);
int mlrt_set(MlrtHandle *handle, const char *name, const void *data, size_t bytes);
int mlrt_set_size(MlrtHandle *handle, const char *name, int64_t value);
int mlrt_set_lr_scale(MlrtHandle *handle, double scale);
int mlrt_reset(MlrtHandle *handle);
const char *mlrt_error(const MlrtHandle *handle);
void mlrt_destroy(MlrtHandle *handle);

/* For the compiler: whether the file would load. It reads only the model's globals. */
int mlrt_check_weights(const MlrtModel *model, const char *path, char *message, size_t size);
