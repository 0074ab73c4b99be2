#include "runtime/embed.h"

#include "runtime/weights.h"

static void keep_warning(const void *context, const char *message) {
    mlrt_fail(&((MlrtEmbedding *)context)->warning, "%s", message);
}

static MlrtExtent extent_of(const MlrtStateDicts *opened, const MlrtGlobal *global,
                            const MlrtArray *array) {
    if (mlrt_is_quantized(global))
        return (MlrtExtent){
            .bytes = global->packing->bytes, .packing = global->packing, .array = array};
    const MlrtFile *file = opened->files;
    while (file->path != array->path)
        file++;
    return (MlrtExtent){file->path, array->data - file->data,
                        .bytes = mlrt_tensor_bytes(&array->tensor)};
}

static bool plan(MlrtEmbedding *embedding, MlrtArena *arena, const MlrtModel *model,
                 const MlrtWeightSources *sources) {
    MlrtStateDicts opened = {0};
    const MlrtArray **arrays = mlrt_match_weights(arena, model, sources, &opened);
    MlrtRecord *records = mlrt_allocate(arena, model->global_count, sizeof *records);
    embedding->extents = mlrt_allocate(arena, model->global_count, sizeof(MlrtExtent));
    embedding->files = mlrt_allocate(arena, opened.file_count, sizeof(char *));
    if (arena->error->failed)
        return false;
    int64_t count = 0;
    for (int64_t i = 0; i < model->global_count; i++)
        if (arrays[i]) {
            const MlrtGlobal *global = &model->globals[i];
            records[count] = (MlrtRecord){.tensor = arrays[i]->tensor, .source = global};
            if (mlrt_is_quantized(global))
                records[count].tensor = (MlrtTensor){NULL, MLRT_U8, 1, &global->packing->bytes};
            records[count++].tensor.name = global->tensor.name;
        }
    MlrtFile header;
    if (!mlrt_lay_out_safetensors(arena, records, count, MLRT_WEIGHTS_KIND, MLRT_FILE_VERSION,
                                  &header))
        return false;
    embedding->header = header.data;
    embedding->header_bytes = header.bytes;
    for (int64_t i = 0; i < count; i++) {
        const MlrtGlobal *global = records[i].source;
        embedding->extents[embedding->extent_count++] =
            extent_of(&opened, global, arrays[global - model->globals]);
    }
    for (int64_t i = 0; i < opened.file_count; i++)
        embedding->files[embedding->file_count++] = opened.files[i].path;
    return true;
}

bool mlrt_plan_embedding(MlrtEmbedding *embedding, const MlrtModel *model, const char **paths,
                         int count) {
    *embedding = (MlrtEmbedding){0};
    MlrtArena arena = {.error = &embedding->error};
    MlrtWeightSources sources = {
        .paths = {paths, count}, .warn = keep_warning, .context = embedding};
    bool is_planned = plan(embedding, &arena, model, &sources);
    embedding->memory = arena.blocks;
    return is_planned;
}

void mlrt_free_embedding(MlrtEmbedding *embedding) {
    mlrt_arena_free(&(MlrtArena){.blocks = embedding->memory});
}
