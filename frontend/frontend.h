/* From a JSON description to a traced program. */
#pragma once

#include "ir/graph.h"

typedef struct Library Library;

/* For reading many descriptions quickly. Zeroed, they are a new library and the usual limit. */
typedef struct {
    const Library *library;
    int64_t step_limit;
} Tracing;

/* The built-in operations and layers. They live as long as `ctx`, and never change. */
const Library *load_library(Context *ctx);

/* Reads the file at `ctx->path`, and sets `ctx->source`. Abandons if it reported an error. */
Program *load_description(Context *ctx);
/* The same, for the bytes of a file. */
Program *read_description(Context *ctx, const void *bytes, size_t length, Tracing tracing);

/* The operations and built-in layers that a description may use, one a line, by family. */
void list_operations(Text *out);
