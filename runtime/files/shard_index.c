#include "runtime/files/shard_index.h"

#include <stdlib.h>
#include <string.h>

#include "runtime/files/scanner.h"

static bool scan_entry(MlrtScanner *scanner, const char *key, void *context) {
    MlrtShardIndex *index = context;
    const char *file = mlrt_scan_string(scanner);
    if (file)
        index->entries =
            mlrt_grow(scanner->arena, index->entries, index->count, sizeof(MlrtIndexEntry));
    if (!file || !index->entries)
        return false;
    index->entries[index->count++] = (MlrtIndexEntry){key, file};
    return true;
}

static bool scan_member(MlrtScanner *scanner, const char *key, void *context) {
    return strcmp(key, "weight_map") != 0 ? mlrt_skip_value(scanner)
                                          : mlrt_scan_object(scanner, scan_entry, context);
}

static int compare_files(const void *a, const void *b) {
    return strcmp(((const MlrtIndexEntry *)a)->file, ((const MlrtIndexEntry *)b)->file);
}

static bool leaves_folder(const char *path) {
    return *path == '/' || !strncmp(path, "../", 3) || strstr(path, "/../");
}

bool mlrt_parse_shard_index(MlrtArena *arena, const MlrtFile *file, MlrtShardIndex *index) {
    *index = (MlrtShardIndex){0};
    if (!mlrt_scan_file(arena, file, scan_member, index))
        return false;
    if (index->count == 0)
        return mlrt_fail(
            arena->error,
            "%s is JSON text with no `weight_map`, so it is not the index of a sharded "
            "model\nhelp: give the safetensors file, or its folder",
            file->path);
    qsort(index->entries, index->count, sizeof *index->entries, compare_files);
    for (int64_t i = 0; i < index->count; i++)
        if (leaves_folder(index->entries[i].file))
            return mlrt_fail(arena->error, "%s names `%s`, which is outside its folder", file->path,
                             index->entries[i].file);
    return true;
}
