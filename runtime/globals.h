/* Moving a model's globals between its devices and safetensors files. */
#pragma once

#include "runtime/engine.h"
#include "runtime/files/checksum.h"
#include "runtime/files/safetensors.h"

/* Of the weights files and checkpoints that this release writes, and the last that it reads. */
#define MLRT_FILE_VERSION "1"
#define MLRT_WEIGHTS_KIND "weights"
#define MLRT_TRAINABLE_KIND "trainable"
#define MLRT_CHECKPOINT_KIND "checkpoint"
#define MLRT_CHECKSUM_NAME "mlower.checksum"

static inline bool mlrt_is_weight(const MlrtGlobal *global) {
    return global->kind == MLRT_PARAMETER || global->kind == MLRT_BUFFER;
}

/* Whether each rank of a run has a value of its own. */
static inline bool mlrt_is_private(const MlrtGlobal *global) {
    return global->kind == MLRT_BUFFER || (global->kind == MLRT_STATE && global->size == 0);
}

/* A global's own name, and then its aliases: there are `alias_count + 1`. */
static inline const char *mlrt_global_name(const MlrtGlobal *global, int64_t index) {
    return index ? global->aliases[index - 1] : global->tensor.name;
}

/* Of all parameters and buffers, with their aliases. */
int64_t mlrt_weight_name_count(const MlrtModel *model);

/* Parses a file that mlower may have written, and checks its version, and its checksum if any. */
bool mlrt_parse_stored(MlrtArena *arena, const MlrtFile *file, MlrtSafetensors *contents);
bool mlrt_is_checkpoint(const MlrtSafetensors *contents);
/* The CRC-32 of all of the file but the four bytes at `stored`, where a checkpoint keeps it. */
uint32_t mlrt_checksum_around(const MlrtFile *file, const char *stored);

/* Sets a global from an array of its shape. */
bool mlrt_set_global(MlrtEngine *engine, const MlrtGlobal *global, const MlrtArray *array);
/* Copies all of it to the host, in row-major order. */
bool mlrt_get_global(MlrtEngine *engine, const MlrtGlobal *global, void *to);
/* Rearranges the float32 weights in place, for inference. */
bool mlrt_pack_weights(MlrtEngine *engine);
/* And back. Without `keeps_values`, all are about to be replaced. */
bool mlrt_unpack_weights(MlrtEngine *engine, bool keeps_values);
/* Fails if this weight, or any, has no initial value to use and has not been set. */
bool mlrt_check_value(MlrtEngine *engine, const MlrtGlobal *global);
bool mlrt_check_values(MlrtEngine *engine);
/*
 * Call it before a step of training. It counts the NaNs and infinities that the parameters were
 * given, such as a CRF's forbidden transitions, and costs nothing if none was set since.
 */
bool mlrt_remember_nonfinite(MlrtEngine *engine);
/* Fails if training has added to those. A finite loss can have a gradient that is not finite. */
bool mlrt_check_not_spoiled(MlrtEngine *engine);
void mlrt_checksum_parameters(MlrtEngine *engine, MlrtChecksum *checksum);

/* A tensor to save: a global under one of its names, or else `data`. */
typedef struct {
    MlrtTensor tensor;
    const MlrtGlobal *global;
    const void *data;
} MlrtSaved;

/* Writes a file of this kind. A checkpoint gets a checksum. Spoiled parameters are refused. */
bool mlrt_save_tensors(MlrtEngine *engine, const char *path, const char *kind,
                       const MlrtSaved *tensors, int64_t count);
