/* From a JSON description to a traced program. */
#pragma once

#include "ir/graph.h"

typedef struct {
    const char *device; /* replaces the home device, unless NULL */
    Strings settings;   /* "name=value", each replacing a const */
} FrontendOptions;

/* Reads the file at `ctx->path`, and sets `ctx->source`. Abandons if it reported an error. */
Program *load_description(Context *ctx, const FrontendOptions *options);
/* The same, for the bytes of a file. */
Program *read_description(Context *ctx, const void *bytes, size_t length,
                          const FrontendOptions *options);

/* The operations and built-in layers that a description may use, one a line, by family. */
void list_operations(Text *out);
