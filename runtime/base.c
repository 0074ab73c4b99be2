#include "runtime/base.h"

#include <stdalign.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#define HUGE_PAGE (2 * MLRT_MIB)

typedef struct MlrtBlock {
    struct MlrtBlock *next;
    void *mapping;
    size_t mapping_bytes;
    alignas(16) char data[];
} Block;

double mlrt_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

MlrtPhrase mlrt_phrase(const char *format, ...) {
    MlrtPhrase phrase;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(phrase.text, sizeof phrase.text, format, arguments);
    va_end(arguments);
    return phrase;
}

MlrtPhrase mlrt_bytes_phrase(int64_t bytes) {
    static const char *const units[] = {"KiB", "MiB", "GiB", "TiB"};
    if (bytes < MLRT_KIB)
        return mlrt_phrase("%d byte%s", (int)bytes, mlrt_plural(bytes, "s"));
    double amount = (double)bytes / 1024;
    int unit = 0;
    for (; amount >= 1024 && unit + 1 < MLRT_COUNT_OF(units); unit++)
        amount /= 1024;
    return mlrt_phrase("%.1f %s", amount, units[unit]);
}

void *mlrt_allocate(MlrtArena *arena, size_t count, size_t item_bytes) {
    size_t bytes;
    bool fits = !__builtin_mul_overflow(count, item_bytes, &bytes) && bytes < PTRDIFF_MAX / 2;
    Block *block = fits ? calloc(1, sizeof *block + bytes) : NULL;
    if (!block) {
        mlrt_fail(arena->error, "out of memory");
        return NULL;
    }
    block->next = arena->blocks;
    arena->blocks = block;
    return block->data;
}

/* The capacity is always the next power of two, so it need not be kept. */
void *mlrt_grow(MlrtArena *arena, void *items, size_t count, size_t item_bytes) {
    if (count & (count - 1))
        return items;
    void *larger = mlrt_allocate(arena, count ? 2 * count : 1, item_bytes);
    return larger && count ? memcpy(larger, items, count * item_bytes) : larger;
}

char *mlrt_arena_printf(MlrtArena *arena, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    size_t bytes = (size_t)vsnprintf(NULL, 0, format, arguments) + 1;
    va_end(arguments);
    char *text = mlrt_allocate(arena, bytes, 1);
    if (text) {
        va_start(arguments, format);
        vsnprintf(text, bytes, format, arguments);
        va_end(arguments);
    }
    return text;
}

bool mlrt_arena_adopt(MlrtArena *arena, void *mapping, size_t bytes) {
    if (!mlrt_allocate(arena, 0, 0)) {
        munmap(mapping, bytes);
        return false;
    }
    arena->blocks->mapping = mapping;
    arena->blocks->mapping_bytes = bytes;
    return true;
}

char *mlrt_allocate_pages(MlrtArena *arena, int64_t bytes) {
    bool is_huge = bytes >= HUGE_PAGE / 2;
    size_t length = is_huge ? mlrt_round_up(bytes, HUGE_PAGE) + HUGE_PAGE : MAX(bytes, 1);
    char *pages = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED) {
        mlrt_fail(arena->error, "out of memory: cannot allocate %s", mlrt_bytes_phrase(bytes).text);
        return NULL;
    }
    if (!mlrt_arena_adopt(arena, pages, length))
        return NULL;
    if (is_huge) {
        pages += -(uintptr_t)pages % HUGE_PAGE;
        madvise(pages, length - HUGE_PAGE, MADV_HUGEPAGE); /* only a hint */
    }
    return pages;
}

void mlrt_arena_free(MlrtArena *arena) {
    while (arena->blocks) {
        Block *block = arena->blocks;
        arena->blocks = block->next;
        if (block->mapping)
            munmap(block->mapping, block->mapping_bytes);
        free(block);
    }
}
