#include "runtime/files/npy.h"
#include "tests/fuzz/arrays.h"
#include "tests/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    MlrtError error = {0};
    MlrtArena arena = {.error = &error};
    MlrtArray array;
    MlrtFile file = {"input", (const char *)data, (int64_t)size};
    if (mlrt_parse_npy(&arena, &file, "x", &array) == error.failed)
        abort();
    if (!error.failed)
        read_as_every_type(&array);
    mlrt_arena_free(&arena);
    return 0;
}
