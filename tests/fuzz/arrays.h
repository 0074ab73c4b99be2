/* For the targets that parse arrays. */
#pragma once

#include <stdlib.h>

#include "runtime/files/array.h"

/* Converts all of the array to each type of a model. A refusal must come with a message. */
static inline void read_as_every_type(const MlrtArray *array) {
    int64_t count = mlrt_element_count(&array->tensor);
    for (int dtype = MLRT_BOOL; dtype <= MLRT_C64; dtype++) {
        MlrtError error = {0};
        void *converted = malloc(count * mlrt_types[dtype].bytes);
        bool is_read = mlrt_array_read(array, 0, count, dtype, converted, &error);
        if (is_read == error.failed || is_read != mlrt_array_check(array, dtype, &error))
            abort();
        free(converted);
    }
}
