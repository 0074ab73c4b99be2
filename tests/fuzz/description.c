/* Any bytes as a description: a program that verifies, or an error that is not an internal one. */
#include "tests/fuzz/frontend.h"
#include "tests/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    check_description(data, size);
    return 0;
}
