/* Tensors pass through one small buffer, so the host never holds a second copy of a model. */
#include "runtime/globals.h"

#include <math.h>
#include <string.h>

#include "runtime/files/output.h"

#define CHUNK_BYTES MLRT_MIB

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
    MlrtArena arena = {.error = engine->error};
    if (mlrt_array_is_native(array, dtype)) {
        mlrt_write(engine, global->device, global->region, global->offset, array->data, bytes);
    } else {
        char *chunk = mlrt_allocate(&arena, MIN(bytes, CHUNK_BYTES), 1);
        for (int64_t done = 0; done < bytes && !engine->error->failed; done += CHUNK_BYTES) {
            int64_t length = MIN(bytes - done, CHUNK_BYTES);
            mlrt_array_read(array, done / width, length / width, dtype, chunk, engine->error);
            mlrt_write(engine, global->device, global->region, global->offset + done, chunk,
                       length);
        }
    }
    mlrt_arena_free(&arena);
    bool *lacks_value = &engine->shared->lacks_value[global - engine->model->globals];
    if (*lacks_value && !engine->error->failed) {
        *lacks_value = false;
        engine->shared->lacking_count--;
    }
    return !engine->error->failed;
}

bool mlrt_check_values(MlrtEngine *engine) {
    for (int64_t i = 0; engine->shared->lacking_count && i < engine->model->global_count; i++)
        if (engine->shared->lacks_value[i])
            return mlrt_fail(engine->error,
                             "`%s` starts as torch.empty, so it must come from a weights file",
                             engine->model->globals[i].tensor.name);
    return !engine->error->failed;
}

/* Reads the chunk that starts `done` bytes into a global. Returns its length, which ends as 0. */
static int64_t read_chunk(MlrtEngine *engine, const MlrtGlobal *global, int64_t done, void *chunk) {
    int64_t length = MIN(mlrt_tensor_bytes(&global->tensor) - done, CHUNK_BYTES);
    return mlrt_read(engine, global->device, global->region, global->offset + done, chunk, length)
               ? length
               : 0;
}

static bool has_nan(const void *chunk, int64_t bytes, int64_t dtype) {
    int found = 0;
    if (dtype == MLRT_F64)
        for (int64_t i = 0; i < bytes / 8; i++)
            found |= isnan(((const double *)chunk)[i]);
    else if (dtype == MLRT_F32 || dtype == MLRT_C64)
        for (int64_t i = 0; i < bytes / 4; i++)
            found |= isnan(((const float *)chunk)[i]);
    return found;
}

const MlrtGlobal *mlrt_find_nan(MlrtEngine *engine) {
    MlrtArena arena = {.error = engine->error};
    char *chunk = mlrt_allocate_pages(&arena, CHUNK_BYTES);
    const MlrtGlobal *found = NULL;
    for (int64_t i = 0; i < engine->model->global_count && !found; i++) {
        const MlrtGlobal *global = &engine->model->globals[i];
        if (global->kind != MLRT_PARAMETER || !global->is_trainable)
            continue;
        for (int64_t done = 0, length; (length = read_chunk(engine, global, done, chunk));
             done += length)
            if (has_nan(chunk, length, global->tensor.dtype))
                found = global;
    }
    mlrt_arena_free(&arena);
    return found;
}

void mlrt_checksum_parameters(MlrtEngine *engine, MlrtChecksum *checksum) {
    MlrtArena arena = {.error = engine->error};
    char *chunk = mlrt_allocate_pages(&arena, CHUNK_BYTES);
    for (int64_t i = 0; i < engine->model->global_count; i++) {
        const MlrtGlobal *global = &engine->model->globals[i];
        if (global->kind == MLRT_PARAMETER)
            for (int64_t done = 0, length; (length = read_chunk(engine, global, done, chunk));
                 done += length)
                mlrt_checksum_add(checksum, chunk, length);
    }
    mlrt_arena_free(&arena);
}

typedef struct {
    MlrtOutputFile file;
    bool has_checksum;
    MlrtChecksum checksum;
    char chunk[CHUNK_BYTES];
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
            for (int64_t done = 0, length;
                 (length = read_chunk(engine, saved->global, done, writer->chunk)); done += length)
                put(writer, record->offset + done, writer->chunk, length);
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
    if (!engine->error->failed) {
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
