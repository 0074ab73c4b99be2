/* Chooses which axes of a loop kernel its vectors cover, and how wide they are. */
#pragma once

#include "codegen/cpu/point.h"

typedef struct {
    Lanes lanes;
    double cycles; /* a rough guess for the whole kernel */
} LaneChoice;

LaneChoice choose_lanes(const CpuTarget *target, const Kernel *kernel);

/* How many registers wide a loop along `axis` may be, before it spills or grows too long. */
int unroll_limit(const CpuTarget *target, const Kernel *kernel, int axis);

/* About how many instructions one evaluation takes, its operands aside. */
double expr_cost(const CpuTarget *target, const Expr *expr, Lanes lanes);

static inline bool expr_is_fold(const Expr *expr) {
    return expr->kind == EXPR_REDUCE || expr->kind == EXPR_SCAN || expr->kind == EXPR_MATMUL;
}
