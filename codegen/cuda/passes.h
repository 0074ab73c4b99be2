/* What each pass of a kernel computes, and what it keeps in registers for a later one. */
#pragma once

#include "codegen/cuda/mapping.h"

/* All by expression. Only those that vary along an inner axis are ever marked. */
typedef struct {
    bool **computes; /* for each pass */
    bool *is_kept;
    bool keeps_any;
} PassPlan;

PassPlan plan_passes(Arena *arena, const Kernel *kernel, const Mapping *mapping);

/* The pass that writes this store; `pass_count` for one that comes after them all. */
int store_pass(const Kernel *kernel, const Store *store);
bool is_folded_in(const Expr *expr, int pass);
/* Whether it is a reduction of either kind, which is folded into and never computed. */
bool is_total(const Expr *expr);
/* Marks all that the marked expressions need, short of reductions and of those that are `known`. */
void mark_operands(const Kernel *kernel, const bool *known, bool *marked);
