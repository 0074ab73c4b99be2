/* Tensors pass through a small buffer, or one at a time, so the host never holds a model twice. */
#include "runtime/globals.h"

#include <math.h>
#include <string.h>

#include "runtime/files/output.h"
#include "runtime/gauges.h"
#include "runtime/packing.h"

int64_t mlrt_weight_name_count(const MlrtModel *model) {
    int64_t count = 0;
    for (int64_t i = 0; i < model->global_count; i++)
        if (mlrt_is_weight(&model->globals[i]))
            count += 1 + model->globals[i].alias_count;
    return count;
}

bool mlrt_is_checkpoint(const MlrtSafetensors *contents) {
    return contents->kind && !strcmp(contents->kind, MLRT_CHECKPOINT_KIND);
}

uint32_t mlrt_checksum_around(const MlrtFile *file, const char *stored) {
    MlrtChecksum checksum;
    const char *rest = stored + sizeof checksum.value;
    mlrt_checksum_start(&checksum);
    mlrt_checksum_add(&checksum, file->data, stored - file->data);
    for (int64_t left; (left = file->data + file->bytes - rest) > 0; rest += MIN(left, MLRT_MIB)) {
        mlrt_checksum_add(&checksum, rest, MIN(left, MLRT_MIB));
        mlrt_release_mapped(rest, MIN(left, MLRT_MIB));
    }
    return checksum.value;
}

static bool checksum_holds(const MlrtFile *file, const MlrtArray *stored) {
    if (!stored || mlrt_tensor_bytes(&stored->tensor) != sizeof(uint32_t))
        return false;
    uint32_t checksum = mlrt_checksum_around(file, stored->data);
    return !memcmp(stored->data, &checksum, sizeof checksum);
}

bool mlrt_parse_stored(MlrtArena *arena, const MlrtFile *file, MlrtSafetensors *contents) {
    if (!mlrt_parse_safetensors(arena, file, contents))
        return false;
    if (contents->version && strcmp(contents->version, MLRT_FILE_VERSION) != 0)
        return mlrt_fail(arena->error,
                         "%s has format version %s, and this model reads version " MLRT_FILE_VERSION
                         "\nhelp: build the model with the mlower that wrote the file",
                         file->path, contents->version);
    if (mlrt_is_checkpoint(contents) &&
        !checksum_holds(file, mlrt_find_array(contents, MLRT_CHECKSUM_NAME)))
        return mlrt_fail(arena->error, "%s is damaged: its checksum does not match", file->path);
    return true;
}

static bool *packed_flag(const MlrtEngine *engine, const MlrtGlobal *global) {
    return &engine->shared->is_packed[global - engine->model->globals];
}

/* Where a packed global can be converted: in its own room, or on the host beside a GPU's. */
static char *host_room(MlrtEngine *engine, const MlrtGlobal *global, MlrtArena *arena) {
    return global->device == MLRT_CPU
               ? engine->frame.regions[MLRT_CPU][global->region] + global->offset
               : mlrt_allocate(arena, global->packing->bytes, 1);
}

static bool set_packed(MlrtEngine *engine, const MlrtGlobal *global, bool packs) {
    char *room = host_room(engine, global, NULL);
    MlrtArray array = {.tensor = global->tensor, .data = room};
    if (packs ? mlrt_pack(global->packing, &array, room, engine->error)
              : mlrt_unpack(global->packing, room, (float *)room, engine->error))
        *packed_flag(engine, global) = packs;
    return !engine->error->failed;
}

bool mlrt_pack_weights(MlrtEngine *engine) {
    const MlrtModel *model = engine->model;
    engine->shared->is_row_major = false;
    for (const MlrtGlobal *global = model->globals; global < model->globals + model->global_count;
         global++)
        if (global->packing && !*packed_flag(engine, global) && !set_packed(engine, global, true))
            return false;
    return true;
}

bool mlrt_unpack_weights(MlrtEngine *engine, bool keeps_values) {
    const MlrtModel *model = engine->model;
    MlrtShared *shared = engine->shared;
    for (int64_t i = 0; !shared->is_row_major && i < model->global_count; i++) {
        if (!shared->is_packed[i] || mlrt_is_quantized(&model->globals[i]))
            continue;
        shared->is_prepared = false;
        if (keeps_values && !set_packed(engine, &model->globals[i], false))
            return false;
        shared->is_packed[i] = false;
    }
    return shared->is_row_major = true;
}

static void write_packed(MlrtEngine *engine, const MlrtGlobal *global, const MlrtArray *array) {
    MlrtArena arena = {.error = engine->error};
    const char *packed = array->data;
    if (!array->is_packed) {
        char *room = host_room(engine, global, &arena);
        mlrt_pack(global->packing, array, room, engine->error);
        packed = room;
    }
    if (array->is_packed || global->device != MLRT_CPU)
        mlrt_write(engine, global->device, global->region, global->offset, packed,
                   global->packing->bytes);
    engine->shared->is_prepared = engine->shared->has_copies = false;
    mlrt_arena_free(&arena);
}

bool mlrt_set_global(MlrtEngine *engine, const MlrtGlobal *global, const MlrtArray *array) {
    int64_t dtype = global->tensor.dtype, width = mlrt_types[dtype].bytes;
    int64_t bytes = mlrt_tensor_bytes(&global->tensor);
    if (*packed_flag(engine, global)) {
        write_packed(engine, global, array);
    } else if (mlrt_array_is_native(array, dtype)) {
        mlrt_write(engine, global->device, global->region, global->offset, array->data, bytes);
    } else {
        char *chunk = engine->chunk;
        for (int64_t done = 0; done < bytes && !engine->error->failed; done += MLRT_CHUNK_BYTES) {
            int64_t length = MIN(bytes - done, MLRT_CHUNK_BYTES);
            mlrt_array_read(array, done / width, length / width, dtype, chunk, engine->error);
            mlrt_write(engine, global->device, global->region, global->offset + done, chunk,
                       length);
        }
    }
    if (engine->error->failed)
        return false;
    MlrtGlobalState *state = &engine->shared->states[global - engine->model->globals];
    engine->shared->lacking_count -= state->lacks_value;
    engine->shared->is_counted = false;
    *state = (MlrtGlobalState){.is_given = true};
    return true;
}

bool mlrt_check_value(MlrtEngine *engine, const MlrtGlobal *global) {
    if (!engine->shared->states[global - engine->model->globals].lacks_value)
        return true;
    if (engine->model->needs_weights && !global->needs_file)
        return mlrt_fail(engine->error, "the model needs its weights, and none gave `%s` a value",
                         global->tensor.name);
    return mlrt_fail(engine->error,
                     "`%s` starts as torch.empty, so it must come from a weights file",
                     global->tensor.name);
}

bool mlrt_check_values(MlrtEngine *engine) {
    for (int64_t i = 0; engine->shared->lacking_count && i < engine->model->global_count; i++)
        if (!mlrt_check_value(engine, &engine->model->globals[i]))
            return false;
    return !engine->error->failed;
}

/* A walk over a global's bytes, in row-major order. Start with a zeroed one, and go to the end. */
typedef struct {
    const char *data;
    int64_t done, length;
    MlrtArena arena;
} Chunk;

/* A packed weight is one chunk. */
static void read_packed(MlrtEngine *engine, const MlrtGlobal *global, Chunk *chunk) {
    chunk->arena.error = engine->error;
    char *room = host_room(engine, global, &chunk->arena);
    float *numbers = mlrt_allocate(&chunk->arena, chunk->length, 1);
    if (global->device != MLRT_CPU)
        mlrt_read(engine, global->device, global->region, global->offset, room,
                  global->packing->bytes);
    mlrt_unpack(global->packing, room, numbers, engine->error);
    chunk->data = (const char *)numbers;
}

static bool next_chunk(MlrtEngine *engine, const MlrtGlobal *global, Chunk *chunk) {
    chunk->done += chunk->length;
    chunk->length = mlrt_tensor_bytes(&global->tensor) - chunk->done;
    if (chunk->length && *packed_flag(engine, global)) {
        read_packed(engine, global, chunk);
    } else {
        chunk->length = MIN(chunk->length, MLRT_CHUNK_BYTES);
        chunk->data = engine->chunk;
        mlrt_read(engine, global->device, global->region, global->offset + chunk->done,
                  engine->chunk, chunk->length);
    }
    if (chunk->length && !engine->error->failed)
        return true;
    mlrt_arena_free(&chunk->arena);
    return false;
}

bool mlrt_get_global(MlrtEngine *engine, const MlrtGlobal *global, void *to) {
    for (Chunk chunk = {0}; next_chunk(engine, global, &chunk);)
        memcpy((char *)to + chunk.done, chunk.data, chunk.length);
    return !engine->error->failed;
}

#define COUNT_NONFINITE(T)                                                                         \
    for (int64_t i = 0; i < chunk.length / (int64_t)sizeof(T); i++) {                              \
        found.nans += isnan(((const T *)chunk.data)[i]) != 0;                                      \
        found.all += !isfinite(((const T *)chunk.data)[i]);                                        \
    }

static MlrtNonfinite count_nonfinite(MlrtEngine *engine, const MlrtGlobal *global) {
    MlrtNonfinite found = {0};
    for (Chunk chunk = {0}; next_chunk(engine, global, &chunk);) {
        if (global->tensor.dtype == MLRT_F64)
            COUNT_NONFINITE(double)
        else if (global->tensor.dtype == MLRT_F32 || global->tensor.dtype == MLRT_C64)
            COUNT_NONFINITE(float)
    }
    return found;
}

bool mlrt_remember_nonfinite(MlrtEngine *engine) {
    MlrtShared *shared = engine->shared;
    if (shared->is_counted)
        return !engine->error->failed;
    for (int64_t i = 0; i < engine->model->global_count && !engine->error->failed; i++) {
        const MlrtGlobal *global = &engine->model->globals[i];
        MlrtGlobalState *state = &shared->states[i];
        if (global->kind != MLRT_PARAMETER || !global->changes_in_training || state->is_counted)
            continue;
        state->nonfinite = count_nonfinite(engine, global);
        state->is_counted = !engine->error->failed;
    }
    return shared->is_counted = !engine->error->failed;
}

bool mlrt_check_not_spoiled(MlrtEngine *engine) {
    for (int64_t i = 0; i < engine->model->global_count && !engine->error->failed; i++) {
        const MlrtGlobal *global = &engine->model->globals[i];
        const MlrtGlobalState *state = &engine->shared->states[i];
        if (!state->is_counted)
            continue;
        MlrtNonfinite found = count_nonfinite(engine, global);
        if (found.nans > state->nonfinite.nans || found.all > state->nonfinite.all) {
            mlrt_fail(engine->error, "`%s` has become %s, so no weights or checkpoint are written",
                      global->tensor.name, found.nans > state->nonfinite.nans ? "NaN" : "infinite");
            mlrt_suggest_debugging(engine);
        }
    }
    return !engine->error->failed;
}

void mlrt_checksum_parameters(MlrtEngine *engine, MlrtChecksum *checksum) {
    for (int64_t i = 0; i < engine->model->global_count; i++) {
        const MlrtGlobal *global = &engine->model->globals[i];
        if (global->kind == MLRT_PARAMETER)
            for (Chunk chunk = {0}; next_chunk(engine, global, &chunk);)
                mlrt_checksum_add(checksum, chunk.data, chunk.length);
    }
}

typedef struct {
    MlrtOutputFile file;
    bool has_checksum;
    MlrtChecksum checksum;
} Writer;

static void put(Writer *writer, int64_t offset, const char *data, int64_t bytes) {
    if (writer->has_checksum)
        mlrt_checksum_add(&writer->checksum, data, bytes);
    mlrt_output_write(&writer->file, offset, data, bytes);
}

/* The record with no source is the checksum's. */
static void write_records(MlrtEngine *engine, Writer *writer, const MlrtRecord *records,
                          int64_t count) {
    int64_t checksum_offset = 0;
    for (const MlrtRecord *record = records; record < records + count; record++) {
        const MlrtSaved *saved = record->source;
        if (!saved)
            checksum_offset = record->offset;
        else if (!saved->global)
            put(writer, record->offset, saved->data, mlrt_tensor_bytes(&saved->tensor));
        else
            for (Chunk chunk = {0}; next_chunk(engine, saved->global, &chunk);)
                put(writer, record->offset + chunk.done, chunk.data, chunk.length);
    }
    if (writer->has_checksum)
        mlrt_output_write(&writer->file, checksum_offset, &writer->checksum.value,
                          sizeof writer->checksum.value);
}

bool mlrt_save_tensors(MlrtEngine *engine, const char *path, const char *kind,
                       const MlrtSaved *tensors, int64_t count) {
    static const int64_t checksum_shape[] = {sizeof(uint32_t)};
    MlrtArena arena = {.error = engine->error};
    Writer *writer = mlrt_allocate(&arena, 1, sizeof *writer);
    MlrtRecord *records = mlrt_allocate(&arena, count + 1, sizeof *records);
    MlrtFile header;
    if (mlrt_check_not_spoiled(engine)) {
        for (int64_t i = 0; i < count; i++)
            records[i] = (MlrtRecord){.tensor = tensors[i].tensor, .source = &tensors[i]};
        writer->has_checksum = !strcmp(kind, MLRT_CHECKPOINT_KIND);
        if (writer->has_checksum)
            records[count++].tensor = (MlrtTensor){MLRT_CHECKSUM_NAME, MLRT_U8, 1, checksum_shape};
        mlrt_checksum_start(&writer->checksum);
    }
    if (!engine->error->failed &&
        mlrt_lay_out_safetensors(&arena, records, count, kind, MLRT_FILE_VERSION, &header)) {
        if (mlrt_output_open(&writer->file, path, engine->error)) {
            put(writer, 0, header.data, header.bytes);
            write_records(engine, writer, records, count);
        }
        mlrt_output_close(&writer->file);
    }
    mlrt_arena_free(&arena);
    return !engine->error->failed;
}
