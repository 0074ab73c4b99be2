/*
 * The user's cache of built files. A file there is named by a hash of all that went into it, and
 * arrives by a rename, so builds that race both succeed.
 */
#pragma once

#include "ir/context.h"

/* Creates the cache's folder of this name, and gives it with its final slash. */
const char *cache_folder(Context *ctx, const char *name);

/* Marks the file as used. If it is absent, removes those beside it that have long been unused. */
bool cache_has(Context *ctx, const char *path);
