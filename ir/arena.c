#include "ir/arena.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { BLOCK_BYTES = 1 << 18, ALIGNMENT = 16 };

struct ArenaBlock {
    struct ArenaBlock *previous;
    size_t used, capacity;
    _Alignas(ALIGNMENT) char data[];
};

static struct ArenaBlock *new_block(Arena *arena, size_t capacity) {
    struct ArenaBlock *block = capacity < SIZE_MAX / 2 ? calloc(1, sizeof *block + capacity) : NULL;
    if (!block) {
        fputs("mlower: error[limit]: out of memory\n", stderr);
        exit(1);
    }
    block->capacity = capacity;
    arena->total_bytes += capacity;
    return block;
}

void *arena_alloc(Arena *arena, size_t bytes) {
    struct ArenaBlock *block = arena->block;
    if (block && bytes > BLOCK_BYTES / 4) {
        /* A large object gets a block of its own, behind the one that is being filled. */
        struct ArenaBlock *own = new_block(arena, bytes);
        own->previous = block->previous;
        block->previous = own;
        return own->data;
    }
    if (!block || block->used + bytes > block->capacity) {
        block = new_block(arena, MAX(bytes, (size_t)BLOCK_BYTES));
        block->previous = arena->block;
        arena->block = block;
    }
    void *memory = block->data + block->used;
    block->used += (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
    return memory;
}

void *arena_copy(Arena *arena, const void *data, size_t bytes) {
    void *copy = arena_alloc(arena, bytes);
    if (bytes)
        memcpy(copy, data, bytes);
    return copy;
}

char *arena_string(Arena *arena, const char *start, size_t length) {
    char *copy = arena_alloc(arena, length + 1);
    if (length)
        memcpy(copy, start, length);
    return copy;
}

char *arena_vprintf(Arena *arena, const char *format, va_list arguments) {
    va_list again;
    va_copy(again, arguments);
    size_t bytes = (size_t)vsnprintf(NULL, 0, format, again) + 1;
    va_end(again);
    char *string = arena_alloc(arena, bytes);
    vsnprintf(string, bytes, format, arguments);
    return string;
}

char *arena_printf(Arena *arena, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    char *string = arena_vprintf(arena, format, arguments);
    va_end(arguments);
    return string;
}

void arena_free(Arena *arena) {
    while (arena->block) {
        struct ArenaBlock *previous = arena->block->previous;
        free(arena->block);
        arena->block = previous;
    }
    arena->total_bytes = 0;
}

void *vec_grown(Arena *arena, void *items, int count, int *capacity, size_t item_bytes) {
    *capacity = MAX(4, *capacity * 2);
    void *grown = arena_alloc(arena, (size_t)*capacity * item_bytes);
    if (count)
        memcpy(grown, items, (size_t)count * item_bytes);
    return grown;
}
