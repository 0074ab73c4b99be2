/* From a JSON description to a traced program. */
#pragma once

#include "ir/graph.h"

typedef struct Library Library;

typedef struct {
    const char *device;     /* replaces the home device, unless NULL */
    Strings settings;       /* "name=value", each replacing a const */
    bool uses_tensor_cores; /* the precision allows them, so attention may stay in one piece */
    /* For reading many descriptions quickly. Zeroed, they are a new library and the usual limit. */
    const Library *library;
    int64_t step_limit;
    bool is_distributed;
} FrontendOptions;

/* The built-in operations and layers. They live as long as `ctx`, and never change. */
const Library *load_library(Context *ctx);

/* Reads the file at `ctx->path`, and sets `ctx->source`. Abandons if it reported an error. */
Program *load_description(Context *ctx, const FrontendOptions *options);
/* The same, for the bytes of a file. */
Program *read_description(Context *ctx, const void *bytes, size_t length,
                          const FrontendOptions *options);

/* The operations and built-in layers that a description may use, one a line, by family. */
void list_operations(Text *out);
