/*
 * The work goes by slabs: runs of columns whose elements lie together in the row-major weight. That
 * is a panel of a Linear's weight, and all of one that is stored transposed. Only one slab at a
 * time is ever copied.
 */
#include "runtime/packing.h"

#include <float.h>
#include <string.h>

enum { BLOCK = MLRT_INT8_BLOCK, INT8_OFFSET = 128, INT8_MOST = 127 };
enum { LEAST_SLAB_ELEMENTS = 1 << 14 };

static uint32_t bits_of(float number) {
    uint32_t bits;
    memcpy(&bits, &number, sizeof bits);
    return bits;
}

static float float_of(uint32_t bits) {
    float number;
    memcpy(&number, &bits, sizeof number);
    return number;
}

static uint16_t to_bf16(float number) {
    uint32_t bits = bits_of(number);
    return (uint16_t)(number != number ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

static float from_bf16(uint16_t bits) {
    return float_of((uint32_t)bits << 16);
}

/*
 * Gives the scale. It is rounded first, by so little that the largest number still becomes 127. So
 * a block that has been converted back is quantized to the same bytes again.
 */
static uint16_t quantize_block(const float *numbers, uint8_t *bytes) {
    const float rounder = 0x1.8p23f; /* a sum with this has its nearest integer in its low bits */
    int32_t largest = 0;             /* as bits, among which a NaN is the greatest */
    for (int i = 0; i < BLOCK; i++)
        largest = MAX(largest, (int32_t)(bits_of(numbers[i]) & INT32_MAX));
    uint16_t scale = to_bf16(float_of((uint32_t)largest) / INT8_MOST);
    float divisor = MAX(from_bf16(scale), FLT_MIN);
    for (int i = 0; i < BLOCK; i++)
        bytes[i] = (uint8_t)(bits_of(numbers[i] / divisor + rounder) + INT8_OFFSET);
    return scale;
}

/* Up to BLOCK terms of one column. */
typedef struct {
    int64_t offsets[BLOCK]; /* in the row-major weight, from the column's first term */
    int count, padded_count;
    bool is_dense;
    int64_t value, scale; /* its first element among the packed ones, and among the scales */
} Block;

static void start_block(const MlrtPacking *packing, int64_t term, Block *block) {
    int64_t tap = term / packing->channels, channel = term % packing->channels;
    block->count = (int)MIN(BLOCK, packing->taps * packing->channels - term);
    block->padded_count = (int)MIN(BLOCK, packing->padded_depth - term);
    block->is_dense = block->count == BLOCK && packing->taps == 1 && packing->channel_stride == 1;
    for (int i = 0; i < block->count; i++) {
        block->offsets[i] = tap * packing->tap_stride + channel * packing->channel_stride;
        if (++channel == packing->channels) {
            channel = 0;
            tap++;
        }
    }
}

/* A step is a 32-bit word, unless the panel has one column and so is dense. */
static void spread_steps(const MlrtPacking *packing, const void *from, char *to, int bytes) {
    int64_t width = packing->width;
    if (width == 1)
        memcpy(to, from, bytes);
    else
        for (int i = 0; i < bytes; i += 4)
            memcpy(to + i * width, (const char *)from + i, 4);
}

static void collect_steps(const MlrtPacking *packing, const char *from, void *to, int bytes) {
    int64_t width = packing->width;
    if (width == 1)
        memcpy(to, from, bytes);
    else
        for (int i = 0; i < bytes; i += 4)
            memcpy((char *)to + i, from + i * width, 4);
}

/* `column` is NULL for one that only pads its panel. */
static void pack_block(const MlrtPacking *packing, const Block *block, const float *column,
                       char *to) {
    float gathered[BLOCK];
    const float *numbers = gathered;
    if (column && block->is_dense)
        numbers = column + block->offsets[0];
    else
        for (int i = 0; i < BLOCK; i++)
            gathered[i] = column && i < block->count ? column[block->offsets[i]] : 0;
    if (packing->form == MLRT_PACKED_INT8) {
        uint8_t bytes[BLOCK];
        ((uint16_t *)(to + packing->scales_offset))[block->scale] = quantize_block(numbers, bytes);
        spread_steps(packing, bytes, to + block->value, BLOCK);
    } else if (packing->form == MLRT_PACKED_BF16) {
        uint16_t halves[BLOCK];
        for (int i = 0; i < BLOCK; i++)
            halves[i] = to_bf16(numbers[i]);
        spread_steps(packing, halves, to + 2 * block->value, 2 * block->padded_count);
    } else {
        spread_steps(packing, numbers, to + 4 * block->value, 4 * block->count);
    }
}

static void unpack_block(const MlrtPacking *packing, const Block *block, const char *from,
                         float *column) {
    float numbers[BLOCK];
    if (packing->form == MLRT_PACKED_INT8) {
        uint8_t bytes[BLOCK];
        float scale = from_bf16(((const uint16_t *)(from + packing->scales_offset))[block->scale]);
        collect_steps(packing, from + block->value, bytes, BLOCK);
        for (int i = 0; i < BLOCK; i++)
            numbers[i] = (float)(bytes[i] - INT8_OFFSET) * scale;
    } else if (packing->form == MLRT_PACKED_BF16) {
        uint16_t halves[BLOCK] = {0};
        collect_steps(packing, from + 2 * block->value, halves, 2 * block->padded_count);
        for (int i = 0; i < BLOCK; i++)
            numbers[i] = from_bf16(halves[i]);
    } else {
        collect_steps(packing, from + 4 * block->value, numbers, 4 * block->count);
    }
    if (block->is_dense)
        memcpy(column + block->offsets[0], numbers, sizeof numbers);
    else
        for (int i = 0; i < block->count; i++)
            column[block->offsets[i]] = numbers[i];
}

/* Panels are counted through all the matrices. */
typedef struct {
    int64_t first_panel, end_panel;
    int64_t first, count; /* of its elements in the row-major weight */
} Slab;

static int64_t panels_per_matrix(const MlrtPacking *packing) {
    return packing->padded_columns / packing->width;
}

static int64_t panel_start(const MlrtPacking *packing, int64_t panel) {
    int64_t panels = panels_per_matrix(packing);
    return panel / panels * packing->batch_stride +
           panel % panels * packing->width * packing->column_stride;
}

/* Start with a zeroed one. No slab is larger than the first. */
static bool next_slab(const MlrtPacking *packing, Slab *slab) {
    int64_t depth = packing->taps * packing->channels, matrix = packing->columns * depth;
    int64_t per_matrix = panels_per_matrix(packing), panels = packing->batches * per_matrix;
    bool matrices_follow = packing->batches == 1 || packing->batch_stride == matrix;
    slab->first_panel = slab->end_panel;
    slab->first += slab->count;
    slab->end_panel = matrices_follow ? mlrt_round_up(slab->first_panel + 1, per_matrix) : panels;
    slab->count = slab->end_panel / per_matrix * matrix - slab->first;
    if (matrices_follow && packing->column_stride == depth) {
        int64_t enough = mlrt_ceil_div(LEAST_SLAB_ELEMENTS, packing->width * depth);
        slab->end_panel = MIN(slab->end_panel, slab->first_panel + enough);
        slab->count = MIN(slab->count, enough * packing->width * depth);
    }
    return slab->first_panel < panels;
}

/* `numbers` are the slab's, in row-major order. `packed` begins `skipped` values into the form. */
static void convert_slab(const MlrtPacking *packing, Slab slab, float *numbers, char *packed,
                         int64_t skipped, bool packs) {
    int64_t width = packing->width, depth = packing->padded_depth;
    for (int64_t panel = slab.first_panel; panel < slab.end_panel; panel++) {
        int64_t start = panel_start(packing, panel) - slab.first;
        int64_t columns = packing->columns - panel % panels_per_matrix(packing) * width;
        for (int64_t term = 0; term < depth; term += BLOCK) {
            Block block;
            start_block(packing, term, &block);
            for (int64_t i = 0; i < width; i++) {
                float *column = i < columns ? numbers + start + i * packing->column_stride : NULL;
                block.value = (panel * depth + term) * width + i * packing->step - skipped;
                block.scale = (panel * depth + term) / BLOCK * width + i;
                if (packs)
                    pack_block(packing, &block, column, packed);
                else if (column)
                    unpack_block(packing, &block, packed, column);
            }
        }
    }
}

static float *allocate_slab(MlrtArena *arena, const MlrtPacking *packing) {
    Slab first = {0};
    next_slab(packing, &first);
    return mlrt_allocate(arena, first.count, sizeof(float));
}

bool mlrt_pack(const MlrtPacking *packing, const MlrtArray *array, char *to, MlrtError *error) {
    MlrtArena arena = {.error = error};
    bool copies = array->data == to || !mlrt_array_is_native(array, MLRT_F32);
    float *copy = copies ? allocate_slab(&arena, packing) : NULL;
    for (Slab slab = {0}; !error->failed && next_slab(packing, &slab);)
        if (!copies || mlrt_array_read(array, slab.first, slab.count, MLRT_F32, copy, error))
            convert_slab(packing, slab, copies ? copy : (float *)array->data + slab.first, to, 0,
                         true);
    mlrt_arena_free(&arena);
    return !error->failed;
}

bool mlrt_unpack(const MlrtPacking *packing, const char *from, float *to, MlrtError *error) {
    MlrtArena arena = {.error = error};
    float *copy = from == (char *)to ? allocate_slab(&arena, packing) : NULL;
    for (Slab slab = {0}; !error->failed && next_slab(packing, &slab);) {
        if (copy)
            memcpy(copy, to + slab.first, slab.count * sizeof *copy);
        convert_slab(packing, slab, to + slab.first, copy ? (char *)copy : (char *)from,
                     copy ? slab.first : 0, false);
    }
    mlrt_arena_free(&arena);
    return !error->failed;
}
