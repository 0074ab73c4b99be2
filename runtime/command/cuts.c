/*
 * Reading a page that was cut from a file raises SIGBUS, but the rest of the page that holds the
 * cut just turns to zeros. So each array has a sentinel: its last byte that is not zero.
 */
#include "runtime/command/cuts.h"

#include <stdatomic.h>
#include <sys/mman.h>
#include <unistd.h>

typedef struct MlrtWatch {
    struct MlrtWatch *next, *next_unchecked;
    const MlrtArray *array;
    int64_t bytes;
    const volatile char *sentinel;
    char value;
    bool is_unchecked;
    atomic_bool has_faulted;
} Watch;

/* A signal's handler has no other way to find these. Only a binary links this file. */
static Watch *_Atomic watches;
static int64_t page_bytes;

static bool watch_shard(MlrtDataset *dataset, MlrtShard *shard) {
    const MlrtArray *array = &shard->array;
    int64_t bytes = mlrt_tensor_bytes(&array->tensor);
    Watch *watch = bytes ? mlrt_allocate(&dataset->command->arena, 1, sizeof *watch) : NULL;
    if (!watch)
        return bytes == 0;
    const char *sentinel = array->data + bytes - 1;
    while (!*sentinel && sentinel > array->data && (uintptr_t)sentinel % page_bytes)
        sentinel--;
    /* If a cut takes bytes of an earlier page, it takes this page too. */
    *watch = (Watch){watches, NULL, array, bytes, sentinel, *sentinel, false, false};
    watches = shard->watch = watch;
    return true;
}

bool mlrt_watch_for_cuts(MlrtDataset *dataset) {
    page_bytes = sysconf(_SC_PAGESIZE);
    for (const MlrtTable *table = dataset->tables; table < dataset->tables + dataset->table_count;
         table++)
        for (int64_t i = 0; i < table->entry->input_count; i++)
            for (int64_t k = 0; k < table->columns[i].shard_count; k++) {
                MlrtShard *shard = &table->columns[i].shards[k];
                bool is_in_memory = shard->dense && shard->dense != shard->array.data;
                if (!is_in_memory && !shard->watch && !watch_shard(dataset, shard))
                    return false;
            }
    return true;
}

void mlrt_mark_read(MlrtDataset *dataset, const MlrtShard *shard) {
    Watch *watch = shard->watch;
    if (!watch || watch->is_unchecked)
        return;
    watch->is_unchecked = true;
    watch->next_unchecked = dataset->unchecked;
    dataset->unchecked = watch;
}

bool mlrt_check_uncut(MlrtDataset *dataset) {
    bool is_whole = true;
    for (Watch *watch = dataset->unchecked; watch; watch = watch->next_unchecked) {
        watch->is_unchecked = false;
        if (*watch->sentinel != watch->value || watch->has_faulted)
            is_whole = mlrt_fail(
                &dataset->command->error,
                "%s was cut short or rewritten, or its disk failed, while it was being read",
                watch->array->path);
    }
    dataset->unchecked = NULL;
    return is_whole;
}

bool mlrt_absorb_cut(const void *address) {
    char *page = (char *)address - (uintptr_t)address % MAX(page_bytes, 1);
    bool is_watched = false;
    /* Arrays may share the page, whose zeros will raise no further fault. */
    for (Watch *watch = watches; watch; watch = watch->next) {
        uintptr_t start = (uintptr_t)watch->array->data;
        if (start < (uintptr_t)page + page_bytes && (uintptr_t)page < start + watch->bytes)
            is_watched = watch->has_faulted = true;
    }
    return is_watched && mmap(page, page_bytes, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED,
                              -1, 0) != MAP_FAILED;
}
