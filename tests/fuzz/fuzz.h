/* What libFuzzer calls with each input. A target returns 0, and aborts on a finding of its own. */
#pragma once

#include <stddef.h>
#include <stdint.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);
