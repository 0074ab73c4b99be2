/* Loads each input as a checkpoint, and as weights, into the globals of tests/runtime/kept.json. */
#include <stdlib.h>
#include <string.h>

#include "runtime/checkpoint.h"
#include "runtime/weights.h"
#include "tests/fuzz/fuzz.h"

static const int64_t square[] = {2, 2}, pair[] = {2};
static const char *const aliases[] = {"head.weight", "blocks.0.lora_A.default.weight"};
static const char *const layers[] = {"fc", "blocks.0.lora_A.default", "blocks.1"};

#define GLOBAL(name, rank, shape, of_kind, in_region, at, ...)                                     \
    {.tensor = {name, MLRT_F32, rank, shape},                                                      \
     .kind = (of_kind),                                                                            \
     .region = (in_region),                                                                        \
     .offset = (at),                                                                               \
     __VA_ARGS__}

static const MlrtGlobal globals[] = {
    GLOBAL("fc.weight", 2, square, MLRT_PARAMETER, MLRT_REGION_WEIGHTS, 0, .alias_count = 2,
           .aliases = aliases),
    GLOBAL("scale", 1, pair, MLRT_BUFFER, MLRT_REGION_WEIGHTS, 16, ),
    GLOBAL("carried", 1, pair, MLRT_STATE, MLRT_REGION_STATE, 0, ),
    GLOBAL("fc.weight.exp_avg", 2, square, MLRT_OPTIMIZER_STATE, MLRT_REGION_OPTIMIZER, 0, ),
    GLOBAL("fc.weight.exp_avg_sq", 2, square, MLRT_OPTIMIZER_STATE, MLRT_REGION_OPTIMIZER, 16, ),
};

/* Without this, nearly every input would stop at its checksum. */
static void mend_checksum(MlrtArena *arena, const MlrtFile *file) {
    MlrtSafetensors contents;
    const MlrtArray *stored = mlrt_parse_safetensors(arena, file, &contents)
                                  ? mlrt_find_array(&contents, MLRT_CHECKSUM_NAME)
                                  : NULL;
    if (stored && mlrt_tensor_bytes(&stored->tensor) == sizeof(uint32_t)) {
        uint32_t checksum = mlrt_checksum_around(file, stored->data);
        memcpy((char *)stored->data, &checksum, sizeof checksum);
    }
}

static MlrtEngine *create_engine(MlrtModel *model, MlrtError *error) {
    static const MlrtEntry no_entries[1];
    *model = (MlrtModel){
        .entries = no_entries,
        .global_count = MLRT_COUNT_OF(globals),
        .globals = globals,
        .layer_count = MLRT_COUNT_OF(layers),
        .layers = layers,
        .devices[MLRT_CPU].region_bytes = {
            [MLRT_REGION_WEIGHTS] = 24, [MLRT_REGION_STATE] = 8, [MLRT_REGION_OPTIMIZER] = 32}};
    return mlrt_engine_create(model, (MlrtSettings){.threads = 1, .trains = true}, NULL, error);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static MlrtModel model;
    static MlrtError error;
    static MlrtEngine *engine;
    if (!engine)
        engine = create_engine(&model, &error);
    MlrtArena arena = {.error = &error};
    char *copy = memcpy(malloc(size), data, size);
    MlrtFile file = {"input", copy, (int64_t)size};
    mend_checksum(&arena, &file);

    error.failed = false;
    MlrtCheckpoint checkpoint;
    if (mlrt_parse_checkpoint(&arena, &file, &model, MLRT_ALONE, &checkpoint) == error.failed ||
        (!error.failed && !mlrt_restore_checkpoint(engine, &checkpoint)))
        abort();

    error.failed = false;
    const char *rename = "net.=";
    model.embedded_weights = copy;
    model.embedded_weights_bytes = file.bytes;
    mlrt_set_weights(engine, &(MlrtWeightSources){.renames = {&rename, 1}, .has_options = true});
    free(copy);
    mlrt_arena_free(&arena);
    return 0;
}
