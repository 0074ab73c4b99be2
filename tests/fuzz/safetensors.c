#include "runtime/files/safetensors.h"
#include "tests/fuzz/arrays.h"
#include "tests/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    MlrtError error = {0};
    MlrtArena arena = {.error = &error};
    MlrtSafetensors contents;
    MlrtFile file = {"input", (const char *)data, (int64_t)size};
    if (mlrt_parse_safetensors(&arena, &file, &contents) == error.failed)
        abort();
    for (int64_t i = 0; !error.failed && i < contents.count; i++)
        read_as_every_type(mlrt_find_array(&contents, contents.arrays[i].tensor.name));
    mlrt_arena_free(&arena);
    return 0;
}
