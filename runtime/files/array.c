/*
 * Conversion goes a block at a time: into row-major order and this machine's byte order, then to
 * doubles, which hold every value but a 64-bit integer's, and then to the type that is wanted.
 */
#include "runtime/files/array.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

enum { BLOCK = 256 };

typedef union {
    uint8_t u8[BLOCK];
    int8_t i8[BLOCK];
    uint16_t u16[BLOCK];
    int16_t i16[BLOCK];
    uint32_t u32[BLOCK];
    int32_t i32[BLOCK];
    uint64_t u64[BLOCK];
    int64_t i64[BLOCK];
    float f32[2 * BLOCK];
    double f64[2 * BLOCK];
    char bytes[16 * BLOCK];
} Block;

bool mlrt_checked_bytes(const MlrtTensor *tensor, int64_t *bytes) {
    /* Zeros are left to the end, so that no product of the other sizes can overflow either. */
    bool is_empty = tensor->dtype == MLRT_UNKNOWN_TYPE;
    *bytes = MAX(mlrt_types[tensor->dtype].bytes, 1);
    for (int64_t axis = 0; axis < tensor->rank; axis++) {
        is_empty |= tensor->shape[axis] == 0;
        if (__builtin_mul_overflow(*bytes, MAX(tensor->shape[axis], 1), bytes))
            return false;
    }
    if (is_empty)
        *bytes = 0;
    return true;
}

static bool is_plain(const MlrtArray *array, int64_t dtype) {
    return array->tensor.dtype == dtype && !array->is_big_endian && !array->is_column_major;
}

bool mlrt_array_is_native(const MlrtArray *array, int64_t dtype) {
    return is_plain(array, dtype) && (uintptr_t)array->data % mlrt_types[dtype].bytes == 0;
}

static int64_t column_major_place(const MlrtTensor *tensor, int64_t element) {
    int64_t place = 0;
    for (int64_t axis = tensor->rank - 1; axis >= 0; axis--) {
        place = place * tensor->shape[axis] + element % tensor->shape[axis];
        element /= tensor->shape[axis];
    }
    return place;
}

static void reverse_each(char *bytes, int count, int width) {
    for (char *number = bytes; number < bytes + count * width; number += width)
        for (int i = 0; i < width / 2; i++) {
            char byte = number[i];
            number[i] = number[width - 1 - i];
            number[width - 1 - i] = byte;
        }
}

static void gather(const MlrtArray *array, int64_t first, int count, Block *block) {
    const MlrtType *type = &mlrt_types[array->tensor.dtype];
    int64_t width = type->bytes;
    if (array->is_column_major)
        for (int i = 0; i < count; i++)
            memcpy(block->bytes + i * width,
                   array->data + column_major_place(&array->tensor, first + i) * width, width);
    else
        memcpy(block->bytes, array->data + first * width, count * width);
    int parts = type->kind == 'c' ? 2 : 1;
    if (array->is_big_endian)
        reverse_each(block->bytes, count * parts, type->bytes / parts);
}

static float float_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static float float_from_half(uint32_t half) {
    uint32_t exponent = half >> 10 & 0x1f, fraction = half & 0x3ff;
    float size = exponent == 0    ? (float)fraction * 0x1p-24f
                 : exponent == 31 ? float_from_bits(0x7f800000 | fraction << 13)
                                  : float_from_bits((exponent + 127 - 15) << 23 | fraction << 13);
    return half & 0x8000 ? -size : size;
}

/* It is a half with one bit less of exponent, no infinity, and one NaN. */
static float float_from_e4m3(uint32_t byte) {
    if ((byte & 0x7f) == 0x7f)
        return NAN;
    return float_from_half((byte & 0x80) << 8 | (byte & 0x7f) << 7) * 0x1p8f;
}

#define FOR_EACH(statement)                                                                        \
    for (int i = 0; i < count; i++)                                                                \
    statement

/* A complex number gives two doubles. */
static void widen(const Block *block, int64_t dtype, int count, double *wide) {
    switch (dtype) {
    case MLRT_BOOL: FOR_EACH(wide[i] = block->u8[i] != 0); break;
    case MLRT_U8: FOR_EACH(wide[i] = block->u8[i]); break;
    case MLRT_U16: FOR_EACH(wide[i] = block->u16[i]); break;
    case MLRT_U32: FOR_EACH(wide[i] = block->u32[i]); break;
    case MLRT_U64: FOR_EACH(wide[i] = (double)block->u64[i]); break;
    case MLRT_I8: FOR_EACH(wide[i] = block->i8[i]); break;
    case MLRT_I16: FOR_EACH(wide[i] = block->i16[i]); break;
    case MLRT_I32: FOR_EACH(wide[i] = block->i32[i]); break;
    case MLRT_I64: FOR_EACH(wide[i] = (double)block->i64[i]); break;
    case MLRT_F8_E4M3: FOR_EACH(wide[i] = float_from_e4m3(block->u8[i])); break;
    case MLRT_F8_E5M2: FOR_EACH(wide[i] = float_from_half((uint32_t)block->u8[i] << 8)); break;
    case MLRT_F16: FOR_EACH(wide[i] = float_from_half(block->u16[i])); break;
    case MLRT_BFLOAT16: FOR_EACH(wide[i] = float_from_bits((uint32_t)block->u16[i] << 16)); break;
    case MLRT_F32: FOR_EACH(wide[i] = block->f32[i]); break;
    case MLRT_F64: FOR_EACH(wide[i] = block->f64[i]); break;
    case MLRT_C64: widen(block, MLRT_F32, 2 * count, wide); break;
    default: widen(block, MLRT_F64, 2 * count, wide); break;
    }
}

/* The first of these numbers that the integer type `dtype` cannot hold, or `count`. */
static int first_misfit(const double *wide, int count, int64_t dtype) {
    double end = dtype == MLRT_U8 ? 0x1p8 : dtype == MLRT_I32 ? 0x1p31 : 0x1p63;
    double low = dtype == MLRT_U8 ? 0 : -end;
    int i = 0;
    while (i < count && wide[i] >= low && wide[i] < end && (double)(int64_t)wide[i] == wide[i])
        i++;
    return i;
}

static void narrow(const double *wide, int count, int64_t dtype, void *to) {
    switch ((MlrtDType)dtype) {
    case MLRT_BOOL: FOR_EACH(((uint8_t *)to)[i] = wide[i] != 0); break;
    case MLRT_U8: FOR_EACH(((uint8_t *)to)[i] = (uint8_t)wide[i]); break;
    case MLRT_I32: FOR_EACH(((int32_t *)to)[i] = (int32_t)wide[i]); break;
    case MLRT_I64: FOR_EACH(((int64_t *)to)[i] = (int64_t)wide[i]); break;
    case MLRT_F32: FOR_EACH(((float *)to)[i] = (float)wide[i]); break;
    case MLRT_F64: FOR_EACH(((double *)to)[i] = wide[i]); break;
    case MLRT_C64: FOR_EACH(((float _Complex *)to)[i] = (float)wide[i]); break;
    }
}

/* Returns how many elements were good, which is `count` unless one does not fit. */
static int convert(const Block *block, int64_t from, int count, int64_t dtype, void *to) {
    if (dtype == MLRT_I64 && (from == MLRT_I64 || from == MLRT_U64)) {
        FOR_EACH(if (from == MLRT_U64 && block->i64[i] < 0) return i);
        memcpy(to, block->i64, count * sizeof(int64_t));
        return count;
    }
    double wide[2 * BLOCK];
    widen(block, from, count, wide);
    /* A 64-bit integer that went through a double would be rounded twice. */
    if ((dtype == MLRT_F32 || dtype == MLRT_C64) && (from == MLRT_I64 || from == MLRT_U64))
        FOR_EACH(wide[i] = from == MLRT_I64 ? (float)block->i64[i] : (float)block->u64[i]);
    if (mlrt_types[from].kind == 'c') {
        narrow(wide, 2 * count, MLRT_F32, to);
        return count;
    }
    int good = mlrt_is_integer(dtype) ? first_misfit(wide, count, dtype) : count;
    narrow(wide, good, dtype, to);
    return good;
}

static bool report_misfit(const MlrtArray *array, int64_t element, int64_t dtype,
                          MlrtError *error) {
    const MlrtTensor *tensor = &array->tensor;
    Block block;
    double wide[2] = {0};
    gather(array, element, 1, &block);
    widen(&block, tensor->dtype, 1, wide);
    MlrtPhrase value = tensor->dtype == MLRT_I64   ? mlrt_phrase("%" PRId64, block.i64[0])
                       : tensor->dtype == MLRT_U64 ? mlrt_phrase("%" PRIu64, block.u64[0])
                                                   : mlrt_phrase("%.15g", wide[0]);
    return mlrt_fail(error, "%s: `%s` has %s in row %" PRId64 ", which %s: the model takes %s",
                     array->path, tensor->name, value.text, element / mlrt_row_elements(tensor),
                     wide[0] == trunc(wide[0]) ? "is out of range" : "is not a whole number",
                     mlrt_types[dtype].name);
}

bool mlrt_array_check_type(const MlrtArray *array, int64_t dtype, MlrtError *error) {
    const MlrtType *type = &mlrt_types[array->tensor.dtype];
    if (array->tensor.dtype == MLRT_UNKNOWN_TYPE)
        return mlrt_fail(error, "%s: `%s` has the type `%s`, which mlower does not read",
                         array->path, array->tensor.name, array->type_name);
    return type->kind != 'c' || dtype == MLRT_C64 ||
           mlrt_fail(error, "%s: `%s` is %s, but the model takes %s", array->path,
                     array->tensor.name, type->name, mlrt_types[dtype].name);
}

bool mlrt_array_read(const MlrtArray *array, int64_t first, int64_t count, int64_t dtype, void *to,
                     MlrtError *error) {
    int64_t width = mlrt_types[dtype].bytes;
    if (is_plain(array, dtype)) {
        memcpy(to, array->data + first * width, count * width);
        return true;
    }
    if (!mlrt_array_check_type(array, dtype, error))
        return false;
    for (int64_t done = 0; done < count; done += BLOCK) {
        Block block;
        int length = (int)MIN(BLOCK, count - done);
        gather(array, first + done, length, &block);
        int good = convert(&block, array->tensor.dtype, length, dtype, (char *)to + done * width);
        if (good < length)
            return report_misfit(array, first + done + good, dtype, error);
    }
    return true;
}

bool mlrt_array_check(const MlrtArray *array, int64_t dtype, MlrtError *error) {
    if (!mlrt_array_check_type(array, dtype, error))
        return false;
    if (!mlrt_is_integer(dtype) || array->tensor.dtype == dtype)
        return true;
    int64_t count = mlrt_element_count(&array->tensor);
    Block unused;
    for (int64_t first = 0; first < count; first += BLOCK)
        if (!mlrt_array_read(array, first, MIN(BLOCK, count - first), dtype, &unused, error))
            return false;
    return true;
}
