/* How inputs reach the GPUs: from a copy that stays there, or through a slot's pinned buffer. */
#pragma once

#include "runtime/engine.h"

bool mlrt_uploads_create(MlrtEngine *engine);
void mlrt_uploads_destroy(MlrtEngine *engine);

/*
 * Promises that this host memory, which holds batches of the entry point's `input`, never changes.
 * If it fits easily it is copied to the GPUs that take the input, and is not uploaded again.
 */
bool mlrt_keep_resident(MlrtEngine *engine, const MlrtEntry *entry, int64_t input, const char *host,
                        int64_t bytes);
/* Whether a GPU has a copy of the memory that starts here. */
bool mlrt_is_resident(const MlrtEngine *engine, const char *host);

/* Queues the copies that put the inputs where the entry point reads them. */
void mlrt_upload_inputs(MlrtEngine *engine, const MlrtEntry *entry, const void *const *inputs,
                        int slot);
