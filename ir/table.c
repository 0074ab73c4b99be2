#include "ir/table.h"

#include <string.h>

struct TableEntry {
    const void *key; /* NULL in an empty entry */
    size_t key_bytes;
    uint64_t hash;
    void *value;
};

static uint64_t mix(uint64_t x) {
    x *= 0x9e3779b97f4a7c15U;
    return x ^ x >> 29;
}

uint64_t hash_bytes(const void *bytes, size_t length) {
    const char *next = bytes;
    uint64_t hash = mix(length + 1), word;
    for (; length >= sizeof word; length -= sizeof word, next += sizeof word) {
        memcpy(&word, next, sizeof word);
        hash = mix(hash ^ word);
    }
    word = 0;
    if (length)
        memcpy(&word, next, length);
    return mix(mix(hash ^ word));
}

static struct TableEntry *probe(const Table *table, const void *key, size_t bytes, uint64_t hash) {
    for (size_t i = hash;; i++) {
        struct TableEntry *entry = &table->entries[i & (table->capacity - 1)];
        if (!entry->key || (entry->hash == hash && entry->key_bytes == bytes &&
                            memcmp(entry->key, key, bytes) == 0))
            return entry;
    }
}

static void grow(Table *table) {
    Table old = *table;
    table->capacity = MAX(8, 2 * old.capacity);
    table->entries = NEW_ARRAY(table->arena, struct TableEntry, table->capacity);
    for (size_t i = 0; i < old.capacity; i++) {
        struct TableEntry *entry = &old.entries[i];
        if (entry->key)
            *probe(table, entry->key, entry->key_bytes, entry->hash) = *entry;
    }
}

void *table_find(const Table *table, const void *key, size_t key_bytes) {
    return table->count ? probe(table, key, key_bytes, hash_bytes(key, key_bytes))->value : NULL;
}

void **table_slot(Table *table, const void *key, size_t key_bytes) {
    if (4 * (table->count + 1) > 3 * table->capacity)
        grow(table);
    uint64_t hash = hash_bytes(key, key_bytes);
    struct TableEntry *entry = probe(table, key, key_bytes, hash);
    if (!entry->key) {
        *entry =
            (struct TableEntry){arena_copy(table->arena, key, key_bytes), key_bytes, hash, NULL};
        table->count++;
    }
    return &entry->value;
}

void *table_get(const Table *table, const char *name) {
    return table_find(table, name, strlen(name));
}

void table_set(Table *table, const char *name, void *value) {
    *table_slot(table, name, strlen(name)) = value;
}
