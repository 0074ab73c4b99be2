/* One owner for all the memory of a compilation, and the growable array that lives in it. */
#pragma once

#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define PRINTF_LIKE(string, first) __attribute__((format(printf, string, first)))
#define COUNT_OF(array) ((int)(sizeof(array) / sizeof *(array)))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

/* A zeroed Arena is empty and ready. One thread uses it at a time. */
typedef struct {
    struct ArenaBlock *block;
    size_t total_bytes;
} Arena;

/* Zeroed and 16-byte aligned. Running out of memory ends the process with a message. */
void *arena_alloc(Arena *arena, size_t bytes);
void *arena_copy(Arena *arena, const void *data, size_t bytes);
char *arena_string(Arena *arena, const char *start, size_t length);
char *arena_printf(Arena *arena, const char *format, ...) PRINTF_LIKE(2, 3);
char *arena_vprintf(Arena *arena, const char *format, va_list arguments) PRINTF_LIKE(2, 0);
void arena_free(Arena *arena);

#define NEW(arena, T) ((T *)arena_alloc(arena, sizeof(T)))
#define NEW_ARRAY(arena, T, count) ((T *)arena_alloc(arena, sizeof(T) * (size_t)(count)))

// clang-format off
#define VEC(T) struct { __typeof__(T) *items; int count, capacity; }
// clang-format on

void *vec_grown(Arena *arena, void *items, int count, int *capacity, size_t item_bytes);

/* The item is evaluated first, so it may itself push to the same vector. */
#define VEC_PUSH(arena, vec, ...)                                                                  \
    do {                                                                                           \
        __typeof__(*(vec).items) pushed_ = (__VA_ARGS__);                                          \
        if ((vec).count == (vec).capacity)                                                         \
            (vec).items =                                                                          \
                vec_grown(arena, (vec).items, (vec).count, &(vec).capacity, sizeof pushed_);       \
        (vec).items[(vec).count++] = pushed_;                                                      \
    } while (0)

#define VEC_LAST(vec) ((vec).items[(vec).count - 1])

/* Declares `item` as a pointer to each element in turn. The body must not push to `vec`. */
#define VEC_EACH(item, vec)                                                                        \
    for (__typeof__(*(vec).items) *(item) = (vec).items;                                           \
         (item) && (item) < (vec).items + (vec).count; (item)++)

typedef VEC(int) Ints;
typedef VEC(const char *) Strings;

static inline int64_t ceil_div(int64_t value, int64_t divisor) {
    return (value + divisor - 1) / divisor;
}

static inline int64_t greatest_common_divisor(int64_t a, int64_t b) {
    while (b) {
        int64_t rest = a % b;
        a = b;
        b = rest;
    }
    return a;
}

static inline int64_t round_up(int64_t value, int64_t multiple) {
    return ceil_div(value, multiple) * multiple;
}
