#include "ir/type.h"

#include <math.h>
#include <string.h>

#include "ir/text.h"

static const struct {
    const char *name, *torch_name;
    int bytes;
} dtypes[DT_COUNT] = {
    [DT_BOOL] = {"bool", "bool", 1},     [DT_U8] = {"u8", "uint8", 1},
    [DT_I32] = {"i32", "int32", 4},      [DT_I64] = {"i64", "int64", 8},
    [DT_F32] = {"f32", "float32", 4},    [DT_F64] = {"f64", "float64", 8},
    [DT_BF16] = {"bf16", "bfloat16", 2},
};

int dtype_bytes(DType dtype) {
    return dtypes[dtype].bytes;
}

const char *dtype_name(DType dtype) {
    return dtypes[dtype].name;
}

const char *dtype_torch_name(DType dtype) {
    return dtypes[dtype].torch_name;
}

static int64_t saturate(double number, int64_t low, int64_t high) {
    if (isnan(number))
        return 0;
    return number <= (double)low ? low : number >= (double)high ? high : (int64_t)number;
}

/* The upper half of a float, rounded to the nearest, and to the even one at a tie. */
static int64_t bf16_bits(float number) {
    uint32_t bits;
    memcpy(&bits, &number, sizeof bits);
    return isnan(number) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

double bf16_value(Scalar scalar) {
    uint32_t bits = (uint32_t)scalar.integer << 16;
    float number;
    memcpy(&number, &bits, sizeof number);
    return number;
}

Scalar scalar_from_double(DType dtype, double number) {
    if (dtype == DT_BF16)
        return (Scalar){.integer = bf16_bits((float)number)};
    if (dtype_is_float(dtype))
        return (Scalar){.real = dtype == DT_F32 ? (float)number : number};
    if (dtype == DT_BOOL)
        return (Scalar){.integer = number != 0};
    if (dtype == DT_I32)
        return (Scalar){.integer = saturate(number, INT32_MIN, INT32_MAX)};
    return scalar_from_int(dtype, saturate(number, INT64_MIN, INT64_MAX));
}

Scalar scalar_from_int(DType dtype, int64_t number) {
    switch (dtype) {
    case DT_BOOL: return (Scalar){.integer = number != 0};
    case DT_U8: return (Scalar){.integer = (uint8_t)number};
    case DT_BF16: return (Scalar){.integer = (uint16_t)number};
    case DT_I32: return (Scalar){.integer = (int32_t)number};
    case DT_F32: return (Scalar){.real = (float)number};
    case DT_F64: return (Scalar){.real = (double)number};
    case DT_I64:
    case DT_COUNT: break;
    }
    return (Scalar){.integer = number};
}

Scalar scalar_read(DType dtype, const void *data, int64_t index) {
    switch (dtype) {
    case DT_BOOL:
    case DT_U8: return (Scalar){.integer = ((const uint8_t *)data)[index]};
    case DT_BF16: return (Scalar){.integer = ((const uint16_t *)data)[index]};
    case DT_I32: return (Scalar){.integer = ((const int32_t *)data)[index]};
    case DT_F32: return (Scalar){.real = ((const float *)data)[index]};
    case DT_F64: return (Scalar){.real = ((const double *)data)[index]};
    case DT_I64:
    case DT_COUNT: break;
    }
    return (Scalar){.integer = ((const int64_t *)data)[index]};
}

void scalar_write(DType dtype, void *data, int64_t index, Scalar scalar) {
    switch (dtype) {
    case DT_BOOL:
    case DT_U8: ((uint8_t *)data)[index] = (uint8_t)scalar.integer; break;
    case DT_BF16: ((uint16_t *)data)[index] = (uint16_t)scalar.integer; break;
    case DT_I32: ((int32_t *)data)[index] = (int32_t)scalar.integer; break;
    case DT_I64: ((int64_t *)data)[index] = scalar.integer; break;
    case DT_F32: ((float *)data)[index] = (float)scalar.real; break;
    case DT_F64: ((double *)data)[index] = scalar.real; break;
    case DT_COUNT: break;
    }
}

Dim shape_count_between(Shape shape, int first, int end) {
    Dim count = DIM(1);
    for (int i = first; i < end; i++)
        count = dim_mul(count, shape.dims[i]);
    return count;
}

Dim shape_count(Shape shape) {
    return shape_count_between(shape, 0, shape.rank);
}

static int64_t count_by(Shape shape, int64_t (*size_of)(Dim)) {
    int64_t count = 1;
    for (int i = 0; i < shape.rank; i++)
        count *= size_of(shape.dims[i]);
    return count;
}

int64_t shape_count_hint(Shape shape) {
    return count_by(shape, dim_hint);
}

int64_t shape_count_max(Shape shape) {
    return count_by(shape, dim_max);
}

bool shape_is_empty(Shape shape) {
    for (int i = 0; i < shape.rank; i++)
        if (dim_equal(shape.dims[i], 0))
            return true;
    return false;
}

bool shape_varies(Shape shape) {
    for (int i = 0; i < shape.rank; i++)
        if (dim_varies(shape.dims[i]))
            return true;
    return false;
}

bool shape_equal(Shape a, Shape b) {
    return a.rank == b.rank && memcmp(a.dims, b.dims, sizeof *a.dims * (size_t)a.rank) == 0;
}

Shape shape_insert(Shape shape, int axis, Dim size) {
    for (int i = shape.rank++; i > axis; i--)
        shape.dims[i] = shape.dims[i - 1];
    shape.dims[axis] = size;
    return shape;
}

Shape shape_remove(Shape shape, AxisSet axes) {
    Shape kept = {0};
    for (int i = 0; i < shape.rank; i++)
        if (!(axes & AXIS(i)))
            kept.dims[kept.rank++] = shape.dims[i];
    return kept;
}

Shape shape_reduced(Shape shape, AxisSet axes) {
    for (int i = 0; i < shape.rank; i++)
        if (axes & AXIS(i))
            shape.dims[i] = DIM(1);
    return shape;
}

const char *shape_text(Arena *arena, Shape shape) {
    Text text = {.arena = arena};
    text_append(&text, "[");
    for (int i = 0; i < shape.rank; i++)
        text_printf(&text, "%s%s", i ? ", " : "", dim_text(arena, shape.dims[i]));
    text_append(&text, "]");
    return text_string(&text);
}

int64_t type_bytes(Type type) {
    return shape_count_max(type.shape) * dtype_bytes(type.dtype);
}

Dim type_exact_bytes(Type type) {
    return dim_mul(shape_count(type.shape), dtype_bytes(type.dtype));
}

bool type_equal(Type a, Type b) {
    return a.dtype == b.dtype && shape_equal(a.shape, b.shape);
}

const char *device_name(Device device) {
    static const char *const names[DEVICE_END] = {
        "nowhere", "cpu",     "cuda:0",  "cuda:1",  "cuda:2",  "cuda:3",
        "cuda:4",  "cuda:5",  "cuda:6",  "cuda:7",  "cuda:8",  "cuda:9",
        "cuda:10", "cuda:11", "cuda:12", "cuda:13", "cuda:14", "cuda:15",
    };
    return names[device];
}

bool device_from_name(const char *name, Device home, Device *device) {
    if (strcmp(name, "cuda") == 0) {
        *device = device_is_gpu(home) ? home : DEVICE_CUDA;
        return true;
    }
    for (Device known = DEVICE_CPU; known < DEVICE_END; known++) {
        if (strcmp(name, device_name(known)) == 0) {
            *device = known;
            return true;
        }
    }
    return false;
}
