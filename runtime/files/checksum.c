#include "runtime/files/checksum.h"

#include <string.h>

static uint32_t add_byte(const MlrtChecksum *checksum, uint32_t remainder, uint8_t byte) {
    return remainder >> 8 ^ checksum->tables[0][(uint8_t)remainder ^ byte];
}

static void start(MlrtChecksum *checksum, uint32_t polynomial) {
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t remainder = byte;
        for (int bit = 0; bit < 8; bit++)
            remainder = remainder >> 1 ^ (remainder & 1 ? polynomial : 0);
        checksum->tables[0][byte] = remainder;
    }
    for (int later = 1; later < 8; later++)
        for (int byte = 0; byte < 256; byte++)
            checksum->tables[later][byte] =
                add_byte(checksum, checksum->tables[later - 1][byte], 0);
    checksum->value = 0;
}

void mlrt_checksum_start(MlrtChecksum *checksum) {
    start(checksum, 0xedb88320);
}

void mlrt_checksum_start_castagnoli(MlrtChecksum *checksum) {
    start(checksum, 0x82f63b78);
}

void mlrt_checksum_add(MlrtChecksum *checksum, const char *data, int64_t bytes) {
    uint32_t remainder = ~checksum->value;
    for (; bytes >= 8; data += 8, bytes -= 8) {
        uint64_t word;
        memcpy(&word, data, sizeof word);
        word ^= remainder;
        remainder = 0;
#pragma GCC unroll 8
        for (int i = 0; i < 8; i++)
            remainder ^= checksum->tables[7 - i][word >> 8 * i & 0xff];
    }
    for (; bytes > 0; data++, bytes--)
        remainder = add_byte(checksum, remainder, (uint8_t)*data);
    checksum->value = ~remainder;
}
