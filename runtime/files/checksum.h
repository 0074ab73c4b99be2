/* CRC-32, as zlib computes it. */
#pragma once

#include <stdint.h>

typedef struct {
    uint32_t tables[8][256]; /* what a byte adds when that many more follow it */
    uint32_t value;          /* of all bytes so far */
} MlrtChecksum;

void mlrt_checksum_start(MlrtChecksum *checksum);
void mlrt_checksum_start_castagnoli(MlrtChecksum *checksum); /* CRC-32C instead */
void mlrt_checksum_add(MlrtChecksum *checksum, const char *data, int64_t bytes);

#define MLRT_CHECKSUM_VALUE(checksum, value)                                                       \
    mlrt_checksum_add(checksum, (const char *)&(value), sizeof(value))
