/* Which of a kernel's accesses can move several neighbours along an axis at once, as a vector. */
#pragma once

#include "ir/kernel.h"

enum {
    VECTOR_BYTES = 16,         /* the widest access, and the most that a parameter is aligned to */
    MOST_UNROLLED_COST = 4096, /* unrolling copies the body, and NVRTC's time grows with it */
};

/* The loads and then the stores, by number; NULL for an expression that is no load. */
int memory_access_limit(const Kernel *kernel);
const Access *memory_access(const Kernel *kernel, int number);
int64_t body_cost(const Kernel *kernel);

/* Whether each `width` neighbours are dense and aligned; and whether the axis ends with a vector
 * too.
 */
bool starts_vectors(const Kernel *kernel, const Access *access, int axis, int width);
bool access_is_vectorized_along(const Kernel *kernel, const Access *access, int axis, int width);
/* The other `memory_access` with which this one fills a vector of twice the width, or -1. */
int partner_along(const Kernel *kernel, int number, int axis, int width);

/* The most neighbours that every dense access can move at once; and with no tail left over. */
int widest_aligned_vector(const Kernel *kernel, int axis);
int widest_vector(const Kernel *kernel, int axis);
