/* How large a description may be. Past any of these it gets `error[limit]`. */
#pragma once

#include <stdint.h>

enum {
    MAX_FILE_BYTES = 64 << 20,
    MAX_JSON_VALUES = 2000000,
    MAX_NAME_BYTES = 1000,
    MAX_NESTING = 100,    /* of JSON, brackets, blocks, lists, modules and consts, each */
    MAX_DEPTH = 2000,     /* of the expressions under evaluation, through all calls */
    MAX_LAYERS = 100000,  /* after `repeat` */
    MAX_SIZES = 64,       /* combinations of `sizes` */
    MAX_SIZE = 1 << 30,   /* the end of a size's range */
    MAX_RANGE_PARTS = 8,  /* into which the decisions of one entry point cut the sizes' ranges */
    MAX_ITEMS = 4000000,  /* of a list, a tuple or a string */
    MAX_STEPS = 50000000, /* expressions evaluated */
    MAX_VALUES = 1000000, /* operations after unrolling, over all entry points */
    MAX_TENSOR_RANK = 10,
    MAX_MEMORY = 1 << 30, /* bytes that reading a description may take */
    MAX_REPORTED_ERRORS = 20,
};

#define MAX_TENSOR_ELEMENTS ((int64_t)1 << 38)
/* The magnitude of an int that `.item()` or `int()` takes from a tensor. */
#define MAX_INT_FROM_DATA ((int64_t)1 << 40)
