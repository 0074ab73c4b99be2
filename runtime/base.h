/* Small things that all of the runtime uses: arithmetic, the clock, hashing, and memory. */
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <sys/param.h>

#include "runtime/error.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "files are used in place");

#define MLRT_COUNT_OF(array) ((int)(sizeof(array) / sizeof *(array)))
#define MLRT_KIB ((int64_t)1 << 10)
#define MLRT_MIB ((int64_t)1 << 20)

static inline int64_t mlrt_ceil_div(int64_t value, int64_t divisor) {
    return value / divisor + (value % divisor > 0);
}

static inline int64_t mlrt_round_up(int64_t value, int64_t multiple) {
    return mlrt_ceil_div(value, multiple) * multiple;
}

/* The `counter`-th output of SplitMix64 from the state `key`. */
static inline uint64_t mlrt_hash(uint64_t key, uint64_t counter) {
    uint64_t bits = key + (counter + 1) * 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits ^ bits >> 31;
}

static inline const char *mlrt_plural(int64_t count, const char *ending) {
    return count == 1 ? "" : ending;
}

/* Seconds, on a clock that never goes back. */
double mlrt_now(void);

/* A short piece of a message, returned by value. */
typedef struct {
    char text[192];
} MlrtPhrase;

MlrtPhrase mlrt_phrase(const char *format, ...) MLRT_PRINTF_LIKE(1, 2);
MlrtPhrase mlrt_bytes_phrase(int64_t bytes); /* "1.5 MiB" */

/* Owns memory and mapped files until it is freed. Start one as `{.error = error}`. */
typedef struct {
    struct MlrtBlock *blocks;
    MlrtError *error;
} MlrtArena;

/* Zeroed and 16-byte aligned; NULL, with the arena's error set, when there is no memory. */
void *mlrt_allocate(MlrtArena *arena, size_t count, size_t item_bytes);
/* Room for one more after `count` items: `items` itself, or a copy. Start with NULL and 0. */
void *mlrt_grow(MlrtArena *arena, void *items, size_t count, size_t item_bytes);
char *mlrt_arena_printf(MlrtArena *arena, const char *format, ...) MLRT_PRINTF_LIKE(2, 3);
/* Makes the arena the owner of a mapping. On failure it is unmapped at once. */
bool mlrt_arena_adopt(MlrtArena *arena, void *mapping, size_t bytes);
/* Zeroed pages that cost nothing until they are touched; huge ones for a large request. */
char *mlrt_allocate_pages(MlrtArena *arena, int64_t bytes);
void mlrt_arena_free(MlrtArena *arena);
