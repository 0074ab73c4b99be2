/* Parses text IR. What parses must print as text that parses, and then prints the same. */
#include <stdlib.h>
#include <string.h>

#include "ir/parse.h"
#include "ir/print.h"
#include "tests/fuzz/fuzz.h"

typedef struct {
    Context *ctx;
    Text printed;
} Trip;

static void parse_and_print(void *argument) {
    Trip *trip = argument;
    print_program(parse_program(trip->ctx), &trip->printed);
}

static bool make_trip(Trip *trip, const char *text, size_t length) {
    trip->ctx = context_create("input.ir");
    trip->ctx->source = arena_string(trip->ctx->arena, text, length);
    trip->printed = (Text){.arena = trip->ctx->arena};
    if (context_protect(trip->ctx, parse_and_print, trip))
        return true;
    render_diagnostics(trip->ctx, &trip->printed, false);
    return false;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    Trip first, second;
    if (make_trip(&first, (const char *)data, size)) {
        const char *text = text_string(&first.printed);
        if (!make_trip(&second, text, strlen(text)) ||
            strcmp(text, text_string(&second.printed)) != 0)
            abort();
        context_destroy(second.ctx);
    }
    context_destroy(first.ctx);
    return 0;
}
