#include "ir/packing.h"

static const DType stored_dtypes[] = {
    [QUANTIZE_NONE] = DT_F32, [QUANTIZE_BF16] = DT_BF16, [QUANTIZE_INT8] = DT_U8};

static int64_t word_terms(Quantization form) {
    return dtype_bytes(DT_F32) / dtype_bytes(stored_dtypes[form]);
}

int64_t packed_depth_grain(Quantization form) {
    return form == QUANTIZE_INT8 ? INT8_BLOCK : word_terms(form);
}

int64_t float_panel_width(int64_t columns) {
    enum { WIDE = 32, NARROW = 16 };
    return columns % WIDE == 0 ? WIDE : columns % NARROW == 0 ? NARROW : 0;
}

Packing packing_of(Quantization form, View order, int64_t width) {
    Packing packing = {
        .form = form,
        .order = order,
        .width = width,
        .step = width == 1 ? 1 : word_terms(form),
        .batches = dim_fixed(order.shape.dims[PACKED_BATCH]),
        .columns = dim_fixed(order.shape.dims[PACKED_COLUMN]),
        .depth = dim_fixed(shape_count_between(order.shape, PACKED_TAP, PACKED_AXES)),
    };
    packing.padded_columns = round_up(packing.columns, width);
    packing.padded_depth =
        round_up(packing.depth, form == QUANTIZE_INT8 ? INT8_BLOCK : packing.step);
    return packing;
}

Type packed_values_type(const Packing *packing) {
    return (Type){stored_dtypes[packing->form],
                  SHAPE(packing->batches * packing->padded_columns, packing->padded_depth)};
}

Type packed_scales_type(const Packing *packing) {
    int64_t blocks = packing->form == QUANTIZE_INT8 ? packing->padded_depth / INT8_BLOCK : 0;
    return (Type){DT_BF16, SHAPE(packing->batches * packing->padded_columns, blocks)};
}

int64_t packed_bytes(const Packing *packing) {
    return type_bytes(packed_values_type(packing)) + type_bytes(packed_scales_type(packing));
}
