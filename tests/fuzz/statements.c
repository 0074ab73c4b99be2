/* Each line of the input is a statement in the forward of a small model. */
#include "tests/fuzz/frontend.h"
#include "tests/fuzz/fuzz.h"

static const char before[] =
    "{\"mlower\": 1, \"model\": {\"type\": \"M\"}, \"optimizers\": [{\"type\": \"SGD\"}],"
    " \"loss\": \"output.sum()\","
    " \"inputs\": {\"idx\": {\"shape\": [5], \"dtype\": \"int64\"},"
    "              \"ids\": {\"shape\": [5, 7], \"dtype\": \"int64\"},"
    "              \"mask\": {\"shape\": [5, 7], \"dtype\": \"bool\"}},"
    " \"modules\": {\"M\": {"
    "  \"layers\": {\"f\": {\"type\": \"Linear\", \"in_features\": 7, \"out_features\": 7}},"
    "  \"parameters\": {\"p\": \"torch.randn(2, 4, 9, 11)\"},"
    "  \"state\": {\"s\": \"torch.zeros(5, 7)\"},"
    "  \"inputs\": [\"idx\", \"ids\", \"mask\"],"
    "  \"forward\": [\"img = self.p; a = b = pos = self.f(self.s); t = a.repeat(3, 1, 1)\","
    "                \"row = a[0]; col = a[:, :1]; one = a[0, 0]; m = a.T\", ";
static const char after[] = ", \"return a\"]}}}";

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    Arena arena = {0};
    Text text = {.arena = &arena};
    text_append(&text, before);
    text_quote(&text, arena_string(&arena, (const char *)data, size));
    text_append(&text, after);
    check_description(text.data, text.length);
    arena_free(&arena);
    return 0;
}
