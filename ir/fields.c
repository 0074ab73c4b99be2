#include "ir/fields.h"

#define FIELD(Record, key, kind, member, optional)                                                 \
    {key, FIELD_##kind, offsetof(Record, member), sizeof((Record *)0)->member, optional}
#define ALWAYS(...) FIELD(__VA_ARGS__, false)
#define IF_SET(...) FIELD(__VA_ARGS__, true)

const Field program_fields[] = {
    ALWAYS(Program, "stage", STAGE, stage),
    ALWAYS(Program, "home", DEVICE, home),
    IF_SET(Program, "home_at", SPAN, home_span),
    IF_SET(Program, "sizes", STRINGS, size_names),
    IF_SET(Program, "distributed", BOOL, is_distributed),
    IF_SET(Program, "foreach", BOOL, is_foreach),
    IF_SET(Program, "written_step", BOOL, has_written_step),
    IF_SET(Program, "clips", BOOL, clips),
    IF_SET(Program, "clip_norm", DOUBLE, clip_norm),
    IF_SET(Program, "clip_at", SPAN, clip_span),
    {0},
};

const Field function_fields[] = {
    IF_SET(Function, "padded_rows", I64, padded_rows),
    IF_SET(Function, "too_few_rows", I64, too_few_rows),
    IF_SET(Function, "total_set", I64, total_set),
    IF_SET(Function, "sizes_in_totals", I64, sizes_in_totals),
    {0},
};

const Field global_fields[] = {
    ALWAYS(Global, "kind", GLOBAL_KIND, kind),
    ALWAYS(Global, "device", DEVICE, device),
    ALWAYS(Global, "group", INT, group),
    IF_SET(Global, "aliases", STRINGS, aliases),
    IF_SET(Global, "complex", BOOL, is_complex),
    IF_SET(Global, "needs_file", BOOL, needs_file),
    IF_SET(Global, "size", INT, size),
    IF_SET(Global, "offset", I64, offset),
    IF_SET(Global, "at", SPAN, span),
    IF_SET(Global, "device_at", SPAN, device_span),
    {0},
};

const Field port_fields[] = {
    IF_SET(Port, "complex", BOOL, is_complex),  IF_SET(Port, "target", BOOL, is_target),
    IF_SET(Port, "rows", BOOL, has_rows),       IF_SET(Port, "pin", DEVICE, pin),
    IF_SET(Port, "has_range", BOOL, has_range), IF_SET(Port, "low", DOUBLE, low),
    IF_SET(Port, "high", DOUBLE, high),         IF_SET(Port, "merge", MERGE, merge),
    IF_SET(Port, "watched", BOOL, is_watched),  IF_SET(Port, "at", SPAN, span),
    IF_SET(Port, "pin_at", SPAN, pin_span),     {0},
};

const Field group_fields[] = {
    ALWAYS(OptimizerGroup, "type", OPTIMIZER, kind),
    IF_SET(OptimizerGroup, "fused", SAYS, fused.says),
    IF_SET(OptimizerGroup, "fused_at", SPAN, fused.span),
    IF_SET(OptimizerGroup, "foreach", SAYS, foreach.says),
    IF_SET(OptimizerGroup, "foreach_at", SPAN, foreach.span),
    IF_SET(OptimizerGroup, "at", SPAN, span),
    {0},
};

const Field binding_fields[] = {
    IF_SET(Binding, "complex", BOOL, is_complex),
    IF_SET(Binding, "at", SPAN, span),
    IF_SET(Binding, "reason", STRING, reason),
    {0},
};

enum { MOST_ATTRIBUTES = 5 };

#define ATTRIBUTE(...) ALWAYS(Attributes, __VA_ARGS__)

static const Field attributes[][MOST_ATTRIBUTES + 1] = {
    [FORM_GLOBAL] = {IF_SET(Attributes, "group", INT, group)},
    [FORM_CONTROL] = {ATTRIBUTE("of", CONTROL, control)},
    [FORM_SITE] = {ATTRIBUTE("site", HEX, site)},
    [FORM_PIN] = {IF_SET(Attributes, "on", DEVICE, pin.device),
                  IF_SET(Attributes, "spelling", STRING, pin.spelling)},
    [FORM_COPY] = {IF_SET(Attributes, "scalar", BOOL, is_scalar_copy)},
    [FORM_VIEW] = {IF_SET(Attributes, "offset", DIM, view.offset),
                   ATTRIBUTE("strides", PER_AXIS, view.strides)},
    [FORM_RANGE] = {ATTRIBUTE("low", DIM, range.low), ATTRIBUTE("high", DIM, range.high)},
    [FORM_DIM] = {ATTRIBUTE("of", DIM, dim)},
    [FORM_MESSAGE] = {ATTRIBUTE("message", STRING, message)},
    [FORM_MATMUL] = {IF_SET(Attributes, "batch", INT, matmul.batch_rank),
                     ATTRIBUTE("inner", INT, matmul.inner_rank)},
    [FORM_WINDOW] = {ATTRIBUTE("stride", PER_WINDOW_AXIS, window.stride),
                     ATTRIBUTE("dilation", PER_WINDOW_AXIS, window.dilation),
                     ATTRIBUTE("before", PER_WINDOW_AXIS, window.pad_before),
                     ATTRIBUTE("after", PER_WINDOW_AXIS, window.pad_after),
                     ATTRIBUTE("groups", I64, window.groups)},
    [FORM_ATTENTION] = {ATTRIBUTE("scale", DOUBLE, attention.scale),
                        IF_SET(Attributes, "dropout", DOUBLE, attention.dropout),
                        IF_SET(Attributes, "causal", BOOL, attention.is_causal),
                        IF_SET(Attributes, "spelled_out", BOOL, attention.is_spelled_out),
                        IF_SET(Attributes, "fill", DOUBLE, attention.fill)},
    [FORM_AXIS] = {ATTRIBUTE("axis", INT, axis)},
    [FORM_FOLD_AXIS] = {ATTRIBUTE("axis", INT, axis), ATTRIBUTE("fold", FOLD, fold)},
    [FORM_FOLD_AXES] = {ATTRIBUTE("axes", AXES, axes), ATTRIBUTE("fold", FOLD, fold)},
    [FORM_ORDER] = {ATTRIBUTE("axis", INT, axis),
                    IF_SET(Attributes, "descending", BOOL, descending)},
    [FORM_NORM] = {ATTRIBUTE("axes", AXES, axes), ATTRIBUTE("epsilon", DOUBLE, epsilon)},
};

const Field *attribute_fields(AttributeForm form) {
    return attributes[form];
}

const char *field_word(FieldKind kind, int value) {
    static const char *const says[] = {"unset", "false", "true"};
    static const char *const merges[] = {"mean", "min", "max", "last", "none"};
    switch (kind) {
    case FIELD_DEVICE: return value < DEVICE_END ? device_name(value) : NULL;
    case FIELD_STAGE: return value <= STAGE_SCHEDULED ? stage_name(value) : NULL;
    case FIELD_FOLD: return value <= FOLD_REPLACE ? fold_name(value) : NULL;
    case FIELD_CONTROL: return value < CONTROL_COUNT ? control_name(value) : NULL;
    case FIELD_GLOBAL_KIND: return value <= GLOBAL_PACKED ? global_kind_name(value) : NULL;
    case FIELD_OPTIMIZER: return value < OPTIMIZER_COUNT ? optimizer_name(value) : NULL;
    case FIELD_SAYS: return value < COUNT_OF(says) ? says[value] : NULL;
    case FIELD_MERGE: return value < COUNT_OF(merges) ? merges[value] : NULL;
    default: return NULL;
    }
}
