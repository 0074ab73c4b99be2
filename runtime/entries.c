#include "runtime/entries.h"

#include <inttypes.h>
#include <string.h>

#include "runtime/tensor.h"

const MlrtEntry *mlrt_entry(const MlrtModel *model, MlrtEntryKind kind) {
    MLRT_EACH_ENTRY (entry, model)
        if (entry->kind == kind)
            return entry;
    return NULL;
}

const MlrtEntry *mlrt_inference_named(const MlrtModel *model, const char *name) {
    MLRT_EACH_ENTRY (entry, model)
        if (entry->kind == MLRT_ENTRY_INFER && !strcmp(entry->name, name))
            return entry;
    return NULL;
}

const MlrtEntry *mlrt_next_named_entry(const MlrtModel *model, const MlrtEntry *entry) {
    for (const MlrtEntry *next = entry + 1; next < model->entries + model->entry_count; next++)
        if (next == mlrt_inference_named(model, next->name))
            return next;
    return NULL;
}

static const MlrtEntry *find_variant(const MlrtModel *model, const MlrtEntry *from,
                                     const MlrtEntry *entry) {
    for (; from < model->entries + model->entry_count; from++)
        if (from->kind == entry->kind && !strcmp(from->name, entry->name))
            return from;
    return NULL;
}

const MlrtEntry *mlrt_first_variant(const MlrtModel *model, const MlrtEntry *entry) {
    return find_variant(model, model->entries, entry);
}

const MlrtEntry *mlrt_next_variant(const MlrtModel *model, const MlrtEntry *entry) {
    return find_variant(model, entry + 1, entry);
}

const MlrtEntry *mlrt_next_combination(const MlrtModel *model, const MlrtEntry *entry) {
    const MlrtEntry *next = entry;
    while (next && next->size == entry->size)
        next = mlrt_next_variant(model, next);
    return next;
}

static bool takes_sizes(const MlrtModel *model, const MlrtEntry *entry, const int64_t *sizes) {
    for (int64_t i = 0; i < model->size_name_count; i++)
        if (!mlrt_in_range(entry->ranges[i], sizes[i]))
            return false;
    return true;
}

const MlrtEntry *mlrt_variant_for(const MlrtModel *model, const MlrtEntry *entry,
                                  const int64_t *sizes) {
    while (entry && !takes_sizes(model, entry, sizes))
        entry = mlrt_next_variant(model, entry);
    return entry;
}

int64_t mlrt_scalar_count(const MlrtEntry *entry) {
    int64_t count = 0;
    for (int64_t i = 0; entry->flags & MLRT_GIVES_SCALARS && i < entry->output_count; i++)
        count += mlrt_element_count(&entry->outputs[i].tensor);
    return count;
}

const char *mlrt_sizes_text(MlrtArena *arena, const MlrtModel *model, const MlrtEntry *entry) {
    const char *text = "";
    for (int64_t i = 0; text && i < model->size_name_count; i++) {
        MlrtRange range = mlrt_is_listed(model, i) ? entry->ranges[i] : model->size_ranges[i];
        MlrtPhrase end = mlrt_phrase("..%" PRId64, range.max);
        text = mlrt_arena_printf(arena, "%s%s%s=%" PRId64 "%s", text, i ? "," : "",
                                 model->size_names[i], range.min,
                                 range.max > range.min ? end.text : "");
    }
    return text ? text : "";
}

const MlrtGlobal *mlrt_first_state(const MlrtModel *model) {
    for (int64_t i = 0; i < model->global_count; i++)
        if (model->globals[i].kind == MLRT_STATE)
            return &model->globals[i];
    return NULL;
}
