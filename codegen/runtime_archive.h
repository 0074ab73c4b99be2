/*
 * The runtime that a model links. mlower holds it ready-made for its own toolchain, and as source
 * for any other, which compiles it once into the cache.
 */
#pragma once

#include "codegen/toolchain.h"

/* The archive's bytes. */
Text runtime_archive(Context *ctx, const Toolchain *toolchain);

/* One file of the source, by its path from the project's root. */
const char *runtime_source(const char *path);
