/* Tensors pass through one small buffer, so the host never holds a second copy of a model. */
#include "runtime/globals.h"

#include <math.h>
#include <string.h>

#include "runtime/files/output.h"
#include "runtime/gauges.h"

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
    mlrt_checksum_add(&checksum, rest, file->data + file->bytes - rest);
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

bool mlrt_set_global(MlrtEngine *engine, const MlrtGlobal *global, const MlrtArray *array) {
    int64_t dtype = global->tensor.dtype, width = mlrt_types[dtype].bytes;
    int64_t bytes = mlrt_tensor_bytes(&global->tensor);
    if (mlrt_array_is_native(array, dtype)) {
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

/* Reads what starts `done` bytes into a global to the engine's chunk. Its length ends as 0. */
static int64_t read_chunk(MlrtEngine *engine, const MlrtGlobal *global, int64_t done) {
    int64_t length = MIN(mlrt_tensor_bytes(&global->tensor) - done, MLRT_CHUNK_BYTES);
    return mlrt_read(engine, global->device, global->region, global->offset + done, engine->chunk,
                     length)
               ? length
               : 0;
}

#define COUNT_NONFINITE(T)                                                                         \
    for (int64_t i = 0; i < length / (int64_t)sizeof(T); i++) {                                    \
        found.nans += isnan(((const T *)chunk)[i]) != 0;                                           \
        found.all += !isfinite(((const T *)chunk)[i]);                                             \
    }

static MlrtNonfinite count_nonfinite(MlrtEngine *engine, const MlrtGlobal *global) {
    const void *chunk = engine->chunk;
    MlrtNonfinite found = {0};
    for (int64_t done = 0, length; (length = read_chunk(engine, global, done)); done += length) {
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
            for (int64_t done = 0, length; (length = read_chunk(engine, global, done));
                 done += length)
                mlrt_checksum_add(checksum, engine->chunk, length);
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
            for (int64_t done = 0, length; (length = read_chunk(engine, saved->global, done));
                 done += length)
                put(writer, record->offset + done, engine->chunk, length);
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
