/* What the targets for descriptions and for statements share. */
#pragma once

#include <stdio.h>
#include <stdlib.h>

#include "frontend/frontend.h"
#include "ir/verify.h"

typedef struct {
    Context *ctx;
    const void *bytes;
    size_t length;
} Reading;

static void read_and_verify(void *argument) {
    static Context *library_owner;
    static Tracing tracing = {.step_limit = 200000};
    if (!library_owner) {
        library_owner = context_create("library");
        tracing.library = load_library(library_owner);
    }
    const Reading *reading = argument;
    verify_program(read_description(reading->ctx, reading->bytes, reading->length, tracing));
}

/* Aborts unless the result is a sound program, or a message that is not an internal error. */
static void check_description(const void *bytes, size_t length) {
    Context *ctx = context_create("input.json");
    bool is_read = context_protect(ctx, read_and_verify, &(Reading){ctx, bytes, length});
    bool is_sound = is_read == (ctx->error_count == 0);
    VEC_EACH (diagnostic, ctx->diagnostics)
        is_sound &= (*diagnostic)->code != CODE_INTERNAL;
    Text messages = {.arena = ctx->arena};
    render_diagnostics(ctx, &messages, false);
    if (!is_sound) {
        fputs(text_string(&messages), stderr);
        abort();
    }
    context_destroy(ctx);
}
