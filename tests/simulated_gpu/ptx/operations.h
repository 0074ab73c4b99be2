/* What PTX computes in each lane, by name. */
#pragma once

#include "tests/simulated_gpu/ptx/kernel.h"

// clang-format off
#define TYPES(X)                                                                                   \
    X(none, 0) X(pred, 1) X(u8, 1) X(s8, 1) X(u16, 2) X(s16, 2) X(u32, 4) X(s32, 4)                \
    X(u64, 8) X(s64, 8) X(f32, 4) X(f64, 8) X(bf16, 2) X(bf16x2, 4) X(tf32, 4)
// clang-format on

typedef enum {
#define X(name, bytes) TYPE_##name,
    TYPES(X)
#undef X
} Type;

typedef struct {
    const char *name;
    Apply *apply;
    Type to, from[3];
} Operation;

/* The name is PTX's, with `_` for `.`, u32 for b32, and no modifier of rounding. NULL if unknown.
 */
const Operation *find_operation(const char *name);
/* TYPE_none unless the word names a type. Untyped bits count as unsigned. */
Type find_type(const char *word, int length);
const char *type_name(Type type);
uint32_t type_bytes(Type type);
