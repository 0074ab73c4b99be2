/* A hash table from byte strings to pointers, in an arena. */
#pragma once

#include "ir/arena.h"

/* Start one as `Table table = {.arena = arena};`. Keys are copied. */
typedef struct {
    Arena *arena;
    struct TableEntry *entries;
    size_t count, capacity;
} Table;

/* NULL when the key is absent. */
void *table_find(const Table *table, const void *key, size_t key_bytes);
/* Where the key's value is kept, NULL if the key is new. Valid until the next insertion. */
void **table_slot(Table *table, const void *key, size_t key_bytes);

void *table_get(const Table *table, const char *name);
void table_set(Table *table, const char *name, void *value);

/* The same on every machine and in every release: random sites are hashes of names. */
uint64_t hash_bytes(const void *bytes, size_t length);
