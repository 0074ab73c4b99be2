#include "ir/verify.h"

#include "ir/build.h"
#include "ir/flow.h"
#include "ir/winograd.h"

#define REQUIRE(condition, fault)                                                                  \
    do {                                                                                           \
        if (!(condition))                                                                          \
            return fault;                                                                          \
    } while (0)

static bool equal_but_along(Shape a, Shape b, int axis) {
    return shape_equal(shape_reduced(a, AXIS(axis)), shape_reduced(b, AXIS(axis)));
}

/* Where sizes vary, only what is wrong at all of them is found: run-time checks hold the rest. */
static bool view_fits(View view, Shape base) {
    if (shape_count_max(view.shape) == 0)
        return true;
    int64_t count = shape_count_max(base);
    for (int i = 0; i < view.shape.rank; i++) {
        int64_t moves = dim_min(view.shape.dims[i]) - 1;
        if (moves > 0 && dim_min(dim_abs(view.strides[i])) > count / moves)
            return false;
    }
    Dim first, last;
    view_bounds(view, &first, &last);
    return dim_min(shape_count(view.shape)) <= 0 ||
           (dim_max(first) >= 0 && !dim_known_le(shape_count(base), last));
}

static const char *elementwise_fault(const Value *value) {
    const OpInfo *info = op_info(value->op);
    DType operand = value->args[value->arg_count - 1]->type.dtype;
    for (int i = 0; i < value->arg_count; i++) {
        Type type = value->args[i]->type;
        REQUIRE(shape_equal(type.shape, value->type.shape), "an operand has another shape");
        REQUIRE(type.dtype == (value->op == OP_SELECT && i == 0 ? DT_BOOL : operand),
                "the operands' types differ");
    }
    REQUIRE(info->takes & 1 << operand || operand == DT_BF16, "it does not take this type");
    REQUIRE(info->gives == GIVES_GIVEN ||
                value->type.dtype == (info->gives == GIVES_BOOL ? DT_BOOL : operand),
            "the result has the wrong type");
    return NULL;
}

static const char *concat_fault(const Value *value) {
    int axis = value->attr.axis;
    Dim total = {0};
    for (int i = 0; i < value->arg_count; i++) {
        Type part = value->args[i]->type;
        REQUIRE(part.dtype == value->type.dtype &&
                    equal_but_along(part.shape, value->type.shape, axis),
                "a part does not fit");
        total = dim_add(total, part.shape.dims[axis]);
    }
    REQUIRE(dim_equal(total, value->type.shape.dims[axis]), "the parts do not add up");
    return NULL;
}

static const char *all_reduce_fault(const Value *value) {
    Dim total = {0};
    for (int i = 0; i < value->arg_count; i++) {
        REQUIRE(value->args[i]->type.dtype == value->type.dtype, "the operands' types differ");
        total = dim_add(total, shape_count(value->args[i]->type.shape));
    }
    REQUIRE(shape_equal(value->type.shape, SHAPE(total)), "the parts do not add up");
    return NULL;
}

static const char *matmul_fault(const Value *value) {
    Shape x = value->args[0]->type.shape, y = value->args[1]->type.shape;
    int batch = value->attr.matmul.batch_rank, inner = value->attr.matmul.inner_rank;
    REQUIRE(batch >= 0 && inner >= 0 && batch + inner <= MIN(x.rank, y.rank), "too few axes");
    REQUIRE(x.rank + y.rank - batch - inner <= MAX_RANK, "too many axes");
    for (int i = 0; i < batch; i++)
        REQUIRE(dim_equal(x.dims[i], y.dims[i]), "the batch axes differ");
    for (int i = 0; i < inner; i++)
        REQUIRE(dim_equal(x.dims[x.rank - inner + i], y.dims[batch + i]), "the inner axes differ");
    REQUIRE(shape_equal(value->type.shape, matmul_result_shape(x, y, batch, inner)),
            "the result has the wrong shape");
    return NULL;
}

static const char *conv_fault(Shape image, Shape weight, Shape result, Window window) {
    REQUIRE(image.rank > 2 && image.rank <= 2 + MAX_WINDOW_RANK && weight.rank == image.rank,
            "the ranks are wrong");
    REQUIRE(window.groups > 0 && dim_equal(image.dims[1], dim_mul(weight.dims[1], window.groups)) &&
                dim_divides(DIM(window.groups), weight.dims[0], NULL),
            "the channels do not match");
    for (int i = 0; i + 2 < image.rank; i++)
        REQUIRE(window.stride[i] > 0 && window.dilation[i] > 0, "a stride or dilation is below 1");
    REQUIRE(shape_equal(result, conv_result_shape(image, weight, window)),
            "the shapes do not match");
    return NULL;
}

static bool winograd_operands_fit(const Value *value) {
    Shape image = value->args[0]->type.shape, taps = value->args[1]->type.shape;
    if (image.rank != 4 || taps.rank != 4 || shape_varies(taps) || shape_is_empty(taps) ||
        value->device > DEVICE_CPU)
        return false;
    for (int i = 1; i <= 2; i++)
        if (dim_max(image.dims[i]) < WINOGRAD_SPAN ||
            !dim_divides(DIM(WINOGRAD_TILE), image.dims[i], NULL))
            return false;
    int64_t in = dim_fixed(taps.dims[2]), out = dim_fixed(taps.dims[3]);
    Type transformed = {value->type.dtype, winograd_transformed_shape(in, out)};
    return shape_equal(taps, SHAPE(WINOGRAD_WINDOW, WINOGRAD_WINDOW, image.dims[3], out)) &&
           type_equal(value->args[2]->type, transformed) &&
           shape_equal(value->type.shape, winograd_result_shape(image, out));
}

static const char *attention_fault(const Value *value, const Target *target) {
    bool is_offer = value->op == OP_MAY_ATTEND;
    Value *const *args = value->args + is_offer;
    Type queries = args[ATTENTION_QUERIES]->type, keys = args[ATTENTION_KEYS]->type;
    Type values = args[ATTENTION_VALUES]->type, mask = args[ATTENTION_MASK]->type;
    const Dim *q = queries.shape.dims, *k = keys.shape.dims;
    REQUIRE(queries.shape.rank == 4 && keys.shape.rank == 4 && !shape_is_empty(keys.shape) &&
                dim_equal(q[0], k[0]) && dim_divides(k[1], q[1], NULL) && dim_equal(q[3], k[3]) &&
                equal_but_along(keys.shape, values.shape, 3),
            "the queries, keys and values do not match");
    REQUIRE((queries.dtype == DT_F32 || queries.dtype == DT_BF16) && keys.dtype == queries.dtype,
            "it takes f32 or bf16");
    REQUIRE(mask.shape.rank == 0 || (shape_equal(mask.shape, SHAPE(q[0], q[1], q[2], k[2])) &&
                                     (mask.dtype == DT_BOOL || mask.dtype == DT_F32)),
            "the mask does not fit");
    if (is_offer) {
        REQUIRE(value->attr.attention.dropout == 0 || args[ATTENTION_NOISE]->op == OP_RANDOM,
                "its noise is not random");
        return type_equal(value->type, value->args[0]->type) ? NULL
                                                             : "the result has the wrong type";
    }
    REQUIRE(dim_known_lt(0, q[3]) && dim_known_le(q[3], target->flash.largest_head) &&
                dim_divides(DIM(target->flash.head_multiple), q[3], NULL) &&
                type_equal(keys, values),
            "no kernel takes these heads here");
    REQUIRE(target->flash.takes_spelled_out ||
                (!value->attr.attention.is_spelled_out && !value->attr.attention.fill),
            "no kernel takes it spelled out here");
    REQUIRE(type_equal(value->type, value->op == OP_ATTENTION_KEY_GRAD ? keys : queries),
            "the result has the wrong type");
    return NULL;
}

static const char *second_result_fault(const Value *value) {
    const Value *first = value->args[0];
    REQUIRE(value_is_attention(first) && type_equal(value->type, second_result_type(first)),
            "its operand has no such result");
    return NULL;
}

static const char *backward_fault(const Value *value) {
    REQUIRE(value->arg_count == 2 || (value->arg_count == 3 && names_backward(value->args[2])),
            "it takes an output, a seed, and at most an earlier backward");
    REQUIRE(dtype_is_float(value->type.dtype) && type_equal(value->type, value->args[0]->type) &&
                type_equal(value->type, value->args[1]->type),
            "the output and the seed are not floats of its type");
    return NULL;
}

static const char *gradient_fault(const Value *value) {
    const Value *x = value->args[1];
    REQUIRE(names_backward(value->args[0]) && x->id < value->args[0]->id &&
                (x->op == OP_LOAD || x->op == OP_TRACK),
            "it takes a backward, and a load or a track from before that");
    REQUIRE(type_equal(value->type, x->type), "the result has the wrong type");
    return NULL;
}

static const char *custom_gradient_fault(const Value *value) {
    REQUIRE(value->arg_count > CUSTOM_FIRST_INPUT && value->arg_count % 2 == 1,
            "the number of operands is wrong");
    const Value *seed = custom_placeholder(value, CUSTOM_SEED),
                *result = custom_placeholder(value, CUSTOM_RESULT);
    REQUIRE(seed->op == OP_PLACEHOLDER && result->op == OP_PLACEHOLDER && seed->id < result->id,
            "it needs two placeholders, in order");
    for (int i = 0; i < CUSTOM_FIRST_INPUT; i++)
        REQUIRE(type_equal(value->type, value->args[i]->type), "the result has the wrong type");
    for (int i = CUSTOM_FIRST_INPUT; i < value->arg_count; i += 2)
        REQUIRE(dtype_is_float(value->args[i]->type.dtype) &&
                    type_equal(value->args[i]->type, value->args[i + 1]->type),
                "a gradient does not have its input's type");
    return NULL;
}

static const char *attribute_fault(const Function *function, const Value *value) {
    const Attributes *attr = &value->attr;
    AttributeForm form = op_info(value->op)->form;
    int rank = value->type.shape.rank;
    if (form == FORM_AXIS || form == FORM_FOLD_AXIS || form == FORM_ORDER)
        REQUIRE(attr->axis >= 0 && attr->axis < rank, "it has no such axis");
    if (form == FORM_FOLD_AXES || form == FORM_NORM)
        REQUIRE(!(attr->axes & ~ALL_AXES(rank)), "it has no such axis");
    if (form == FORM_FOLD_AXIS || form == FORM_FOLD_AXES) {
        REQUIRE(attr->fold != FOLD_REPLACE || value->op == OP_SCATTER, "only a scatter replaces");
        REQUIRE(op_info(fold_op(attr->fold))->takes & 1 << value->type.dtype,
                "the fold does not take this type");
    }
    if (form == FORM_CONTROL)
        REQUIRE(type_equal(value->type, control_type(function->program, attr->control)),
                "wrong type");
    if (form == FORM_DATA)
        REQUIRE(!shape_varies(value->type.shape), "its shape varies");
    if (form == FORM_GLOBAL)
        REQUIRE(type_equal(attr->global->type, value->type), "the global has another type");
    if (value->op == OP_UPDATE)
        REQUIRE(attr->group >= 0 && attr->group < function->program->groups.count,
                "there is no such group");
    if (form == FORM_PORT) {
        bool is_input = value->op == OP_INPUT;
        const Port *ports = is_input ? function->inputs.items : function->outputs.items;
        int count = is_input ? function->inputs.count : function->outputs.count;
        REQUIRE(attr->port >= 0 && attr->port < count &&
                    type_equal(ports[attr->port].type, value->type),
                "it has no port of its type");
    }
    return NULL;
}

/* For operations that are not elementwise, and whose attributes are in range. */
static const char *operand_fault(const Value *value) {
    Type type = value->type;
    Type x = value->arg_count > 0 ? value->args[0]->type : type;
    Type y = value->arg_count > 1 ? value->args[1]->type : type;
    const Attributes *attr = &value->attr;
    bool is_real = dtype_is_float(type.dtype) && y.dtype == type.dtype;
    REQUIRE(x.dtype == type.dtype || value->op == OP_ARGSORT || value->op == OP_MATMUL,
            "the result has the wrong type");
    switch (value->op) {
    case OP_DIM: REQUIRE(type_equal(type, (Type){.dtype = DT_I64}), "wrong type"); return NULL;
    case OP_IOTA: REQUIRE(type.dtype == DT_I32 || type.dtype == DT_I64, "wrong type"); return NULL;
    case OP_RANDOM: REQUIRE(is_real || type.dtype == DT_I64, "wrong type"); return NULL;
    case OP_PLACE:
        REQUIRE(value->arg_count == (attr->pin.device ? 1 : 2), "it needs one device");
        break;
    case OP_SIZE:
        REQUIRE(type_equal(x, (Type){.dtype = DT_I64}) && dim_node(attr->dim).symbol &&
                    value->device <= DEVICE_CPU,
                "it takes a symbol, and one i64 on the host");
        break;
    case OP_MERGE:
        REQUIRE(dim_varies(attr->dim) && dim_min(attr->dim) >= 0 && dim_max(attr->dim) <= 1,
                "it takes a condition");
        REQUIRE(type_equal(x, y), "the operands differ");
        break;
    case OP_UPDATE:
    case OP_SURROGATE: REQUIRE(type_equal(x, y), "the operands differ"); break;
    case OP_VIEW: REQUIRE(view_fits(value_view(value), x.shape), "it leaves its base"); return NULL;
    case OP_INSERT:
        REQUIRE(y.dtype == type.dtype && view_fits(value_view(value), x.shape),
                "the part does not fit");
        break;
    case OP_CONCAT: return concat_fault(value);
    case OP_ALL_REDUCE: return is_real ? all_reduce_fault(value) : "it takes floats of one type";
    case OP_AWAIT: REQUIRE(value->args[0]->op == OP_ALL_REDUCE, "it takes an all-reduce"); break;
    case OP_GATHER:
        REQUIRE(type_equal(y, (Type){DT_I64, type.shape}) &&
                    equal_but_along(x.shape, y.shape, attr->axis),
                "the index does not fit");
        return NULL;
    case OP_SCATTER:
        REQUIRE(y.dtype == DT_I64 && equal_but_along(x.shape, y.shape, attr->axis) &&
                    type_equal(value->args[2]->type, (Type){type.dtype, y.shape}),
                "the index or the update does not fit");
        break;
    case OP_WINOGRAD:
        REQUIRE(is_real && winograd_operands_fit(value), "the image or the taps do not fit");
        return NULL;
    case OP_ASSERT:
        REQUIRE(type_equal(x, (Type){.dtype = DT_BOOL}) && attr->message,
                "it takes one bool, and a message");
        break;
    case OP_CHECK:
        REQUIRE(type.dtype == DT_I64 && dim_min(attr->range.low) <= 0 &&
                    (dim_max(attr->range.high) > 0 || dim_min(shape_count(type.shape)) == 0),
                "it needs an i64, and a range that holds 0");
        break;
    case OP_REDUCE:
        REQUIRE(shape_equal(type.shape, shape_reduced(x.shape, attr->axes)),
                "the result has the wrong shape");
        return NULL;
    case OP_FFT:
        REQUIRE(is_real && type_equal(x, y) && x.shape.rank == 2 && !dim_varies(x.shape.dims[1]),
                "it takes two matrices of floats, whose rows have a fixed length");
        x.shape = shape_insert(x.shape, 1, DIM(2));
        break;
    case OP_ARGSORT: REQUIRE(type.dtype == DT_I64, "the result has the wrong type"); break;
    case OP_MATMUL:
        REQUIRE(x.dtype == y.dtype && (is_real || x.dtype == DT_BF16),
                "it takes floats of one type");
        return matmul_fault(value);
    case OP_QUANTIZED_MATMUL:
        REQUIRE(x.dtype == DT_F32 && (y.dtype == DT_BF16 || y.dtype == DT_U8) &&
                    value->arg_count == (y.dtype == DT_U8 ? 3 : 2),
                "it takes f32, and then bf16, or bytes and their scales");
        return matmul_fault(value);
    case OP_CONV:
    case OP_CONV_IMAGE_GRAD:
    case OP_CONV_WEIGHT_GRAD:
        REQUIRE(is_real, "it takes floats of one type");
        if (value->op == OP_CONV)
            return conv_fault(x.shape, y.shape, type.shape, attr->window);
        if (value->op == OP_CONV_IMAGE_GRAD)
            return conv_fault(type.shape, y.shape, x.shape, attr->window);
        return conv_fault(y.shape, type.shape, x.shape, attr->window);
    case OP_SIGMOID:
    case OP_SOFTMAX:
    case OP_LOG_SOFTMAX:
    case OP_NORMALIZE: REQUIRE(is_real, "it takes floats"); break;
    default: break;
    }
    REQUIRE(shape_equal(x.shape, type.shape), "the result has the wrong shape");
    return NULL;
}

static bool can_handle_bf16(const Value *value) {
    Op op = value->op;
    if (op_info(op)->form == FORM_GLOBAL)
        return value->attr.global->kind == GLOBAL_DERIVED ||
               value->attr.global->kind == GLOBAL_PACKED;
    return op == OP_CONSTANT || op == OP_VIEW || op == OP_INSERT || op == OP_CONCAT ||
           op == OP_CAST || op == OP_MATMUL || op == OP_MERGE || op == OP_GATHER;
}

static const char *bf16_fault(const Value *value, const Target *target) {
    DType result = value->type.dtype,
          operand = value->arg_count ? value->args[0]->type.dtype : result;
    if (result != DT_BF16 && operand != DT_BF16)
        return NULL;
    REQUIRE(can_handle_bf16(value) && (target->precision == PRECISION_BF16 || target->quantization),
            "it does not take bf16 here");
    REQUIRE(result == operand || result == DT_F32 || operand == DT_F32, "bf16 meets only f32");
    return NULL;
}

const char *value_fault(const Function *function, const Value *value) {
    const OpInfo *info = op_info(value->op);
    REQUIRE(info->operands < 0 ? value->arg_count > 0 : value->arg_count == info->operands,
            "the number of operands is wrong");
    for (int i = 0; i < value->arg_count; i++) {
        bool takes_backward = value->op == OP_GRADIENT || (value->op == OP_BACKWARD && i == 2);
        REQUIRE(value->args[i] && !value_is_sink(value->args[i]) &&
                    (takes_backward || !names_backward(value->args[i])),
                "an operand is not a value");
    }
    if (value->op == OP_BACKWARD)
        return backward_fault(value);
    if (value->op == OP_GRADIENT)
        return gradient_fault(value);
    if (value->op == OP_CUSTOM_GRADIENT)
        return custom_gradient_fault(value);
    if (info->form == FORM_ATTENTION)
        return attention_fault(value, target_of(function, value));
    if (value->op == OP_SECOND_RESULT)
        return second_result_fault(value);
    const char *fault = bf16_fault(value, target_of(function, value));
    if (fault || info->is_elementwise)
        return fault ? fault : elementwise_fault(value);
    fault = attribute_fault(function, value);
    return fault ? fault : operand_fault(value);
}

static const char *device_fault(const Value *value) {
    REQUIRE(value->device != DEVICE_NONE, "it has no device");
    if (op_info(value->op)->form == FORM_GLOBAL)
        REQUIRE(value->device == value->attr.global->device, "its global is on another device");
    for (int i = 0; i < value->arg_count; i++)
        REQUIRE(names_backward(value->args[i]) ||
                    (value->args[i]->device == value->device) != (value->op == OP_COPY),
                "an operand is on the wrong device");
    return NULL;
}

/* `last_store` is by global: the latest function seen to store it. */
static const char *listed_value_fault(const Function *function, int place,
                                      const Function **last_store) {
    const Value *value = function->values.items[place];
    Stage stage = function->program->stage;
    REQUIRE(value->id == place, "its id is not its place");
    REQUIRE(stage <= op_info(value->op)->last_stage, "it does not belong to this stage");
    for (int i = 0; i < value->arg_count; i++) {
        const Value *arg = value->args[i];
        REQUIRE(arg && arg->id < place && function->values.items[arg->id] == arg,
                "an operand does not come before it");
        REQUIRE(dim_min(guard_condition(arg->guard)) == 1 || is_guarded(value->guard) ||
                    value->op == OP_MERGE,
                "an operand may not have been computed");
    }
    if (value->op == OP_STORE) {
        REQUIRE(last_store[value->attr.global->index] != function, "the global is stored twice");
        last_store[value->attr.global->index] = function;
    }
    const char *fault = value_fault(function, value);
    /* The schedule gets its devices where it is inlined. */
    bool is_placed = stage >= STAGE_PLACED && function->kind != ENTRY_SCHEDULE;
    return !fault && is_placed ? device_fault(value) : fault;
}

const Value *find_faulty_value(const Program *program, const char **fault) {
    const Function **last_store =
        NEW_ARRAY(program->ctx->arena, const Function *, program->globals.count);
    VEC_EACH (function, program->functions) {
        for (int i = 0; i < (*function)->values.count; i++) {
            const Value *value = (*function)->values.items[i];
            const char *found = listed_value_fault(*function, i, last_store);
            if (found) {
                *fault =
                    arena_printf(program->ctx->arena, "`%s` (%%%d of %s): %s",
                                 op_info(value->op)->name, i, entry_name((*function)->kind), found);
                return value;
            }
        }
    }
    return NULL;
}

void verify_program(const Program *program) {
    const char *fault;
    const Value *value = find_faulty_value(program, &fault);
    if (value)
        internal_error(program->ctx, "line %d, %s", value->origin->span.line, fault);
    if (program->stage == STAGE_SCHEDULED)
        verify_schedules(program);
}
