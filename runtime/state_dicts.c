#include "runtime/state_dicts.h"

#include <string.h>
#include <sys/stat.h>

#include "runtime/files/formats.h"
#include "runtime/files/shard_index.h"
#include "runtime/globals.h"

#define ADAPTER_FILE "adapter_model.safetensors"

static bool open_file(MlrtArena *arena, const char *path, MlrtStateDicts *opened, MlrtFile *file) {
    if (!path || !mlrt_map_file(arena, path, file))
        return false;
    MlrtFile *files = mlrt_grow(arena, opened->files, opened->file_count, sizeof *files);
    if (!files)
        return false;
    opened->files = files;
    files[opened->file_count++] = *file;
    return true;
}

static bool add(MlrtArena *arena, const MlrtSafetensors *contents, MlrtStateDicts *opened) {
    MlrtSafetensors *items = mlrt_grow(arena, opened->items, opened->count, sizeof *items);
    if (!items)
        return false;
    opened->items = items;
    items[opened->count++] = *contents;
    return true;
}

bool mlrt_add_state_dict(MlrtArena *arena, const MlrtFile *file, MlrtStateDicts *opened) {
    MlrtSafetensors contents;
    return mlrt_parse_stored(arena, file, &contents) && add(arena, &contents, opened);
}

/* The index decides where each tensor comes from, whatever else the shards hold. */
static bool add_shards(MlrtArena *arena, const MlrtFile *file, MlrtStateDicts *opened) {
    MlrtShardIndex index;
    if (!mlrt_parse_shard_index(arena, file, &index))
        return false;
    MlrtSafetensors shard = {0}, all = {.path = file->path, .count = index.count};
    all.arrays = mlrt_allocate(arena, index.count, sizeof *all.arrays);
    int folder_length = (int)(basename(file->path) - file->path);
    for (int64_t i = 0; all.arrays && i < index.count; i++) {
        const MlrtIndexEntry *entry = &index.entries[i];
        if (i == 0 || strcmp(entry->file, entry[-1].file) != 0) {
            MlrtFile part;
            const char *path =
                mlrt_arena_printf(arena, "%.*s%s", folder_length, file->path, entry->file);
            if (!open_file(arena, path, opened, &part) || !mlrt_parse_stored(arena, &part, &shard))
                return mlrt_error_append(arena->error, "\nnote: %s names that file", file->path);
        }
        const MlrtArray *array = mlrt_find_array(&shard, entry->name);
        if (!array)
            return mlrt_fail(arena->error, "%s has no `%s`, though %s says so", shard.path,
                             entry->name, file->path);
        all.arrays[i] = *array;
    }
    return all.arrays && mlrt_sort_arrays(&all, arena->error) && add(arena, &all, opened);
}

static bool add_file(MlrtArena *arena, const char *path, MlrtStateDicts *opened) {
    MlrtFile file;
    if (!open_file(arena, path, opened, &file))
        return false;
    MlrtFormatKind kind = mlrt_recognise(&file).kind;
    bool is_index = kind == MLRT_JSON || (kind == MLRT_TEXT && mlrt_has_extension(path, ".json"));
    return is_index ? add_shards(arena, &file, opened) : mlrt_add_state_dict(arena, &file, opened);
}

/* The path of the first of these that the folder has, or NULL. A broken link counts. */
static const char *find_in_folder(MlrtArena *arena, const char *folder, const char *const *names) {
    const char *slash = folder[strlen(folder) - 1] == '/' ? "" : "/";
    for (struct stat status; *names; names++) {
        const char *path = mlrt_arena_printf(arena, "%s%s%s", folder, slash, *names);
        if (path && !lstat(path, &status))
            return path;
    }
    return NULL;
}

/* The pickles are found only to say how to convert them. */
static bool add_folder(MlrtArena *arena, const char *folder, MlrtStateDicts *opened) {
    static const char *const models[] = {"model.safetensors", "model.safetensors.index.json",
                                         "pytorch_model.bin", "pytorch_model.bin.index.json", NULL};
    static const char *const adapters[] = {ADAPTER_FILE, "adapter_model.bin", NULL};
    const char *model = find_in_folder(arena, folder, models);
    const char *adapter = find_in_folder(arena, folder, adapters);
    if (!model && !adapter)
        return mlrt_fail(arena->error, "the folder %s has no %s, %s or %s", folder, models[0],
                         models[1], adapters[0]);
    return (!model || add_file(arena, model, opened)) &&
           (!adapter || add_file(arena, adapter, opened));
}

bool mlrt_open_state_dicts(MlrtArena *arena, const char *path, MlrtStateDicts *opened) {
    struct stat status;
    return !stat(path, &status) && S_ISDIR(status.st_mode) ? add_folder(arena, path, opened)
                                                           : add_file(arena, path, opened);
}

bool mlrt_is_adapter(const MlrtSafetensors *contents) {
    return !strcmp(basename(contents->path), ADAPTER_FILE);
}

bool mlrt_is_partial(const MlrtSafetensors *contents) {
    return mlrt_is_adapter(contents) ||
           (contents->kind && !strcmp(contents->kind, MLRT_TRAINABLE_KIND));
}
