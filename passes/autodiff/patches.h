/* A gradient in patches, each for a part of its tensor: where they lie, and how they are joined. */
#pragma once

#include "ir/build.h"

/* Windows that would make more patches than this are scattered instead. */
enum { MOST_PATCHES = 64 };

/* `from` of `source` belongs at `place` of the gradient. The strides of `place` fall. */
typedef struct {
    Value *source;
    View from, place;
    const Origin *origin;
    int order;
    Guard guard;
} Patch;

typedef VEC(Patch) Patches;

/* The elements from `start` to `end` of every `period`, through the whole of a tensor. */
typedef struct {
    Dim period, start, end;
} Stripe;

/* Drops the axes along which `place` does not move, and makes the others rise, slowest first. */
void put_in_memory_order(View *place, View *from);
/* Its elements, in this shape. */
Value *patch_as(Builder *b, const Patch *patch, Shape shape);
/* The fastest axis whose steps may overlap, and the least multiple of its step that would not. */
int find_overlap(View place, int64_t *multiple);
/* A bound on the patches without overlap that a view in memory order is dealt into. */
int64_t patch_count(View place);
/* The whole gradient, from one scatter of the patch's elements. */
Value *scatter_patch(Builder *b, const Patch *patch, Type type);
/* A period of 0 when this view, which is in memory order, is not a stripe of `total` elements. */
Stripe stripe_of(View place, Dim total);
/* Widens the hull by a stripe that is known to lie on one side of it. False if it is not. */
bool widen_hull(Stripe *hull, Stripe stripe);
/* Sorts by offset, and adds up the patches that have one place. */
void merge_patches(Builder *b, Patches *patches);
/* The period that all the patches share as stripes side by side, or 0. */
Dim tiling_period(Patches patches, Dim total, int64_t *covered);
/* The whole gradient, from such stripes and the zeros between them. */
Value *concatenate_patches(Builder *b, Patches patches, Type type, Dim period);
