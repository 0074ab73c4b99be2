/* From a file's bytes to its text. */
#pragma once

#include "ir/context.h"

/* The bytes of the file at `ctx->path`. */
Text read_source_file(Context *ctx);
/* Sets `ctx->source`: UTF-8 with no byte-order mark, and lines that end in LF. */
void decode_source(Context *ctx, const void *bytes, size_t length);

static inline bool is_utf8_continuation(char byte) {
    return (byte & 0xc0) == 0x80;
}

/* Abandons, with what to do, for ONNX, safetensors, a PyTorch archive or Python source. */
void refuse_foreign_file(Context *ctx, const void *bytes, size_t length);
