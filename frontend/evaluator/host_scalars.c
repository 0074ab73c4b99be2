/*
 * Placement lets a CPU scalar join any elementwise value on a GPU. PyTorch is stricter: a few
 * operations take none, and a scalar that was expanded is no scalar. The graph shows neither, so
 * such a pair is also put into a concat that nothing uses, where placement finds the conflict.
 */
#include <string.h>

#include "frontend/evaluator/evaluator.h"
#include "frontend/tensor/storage.h"

/* How many of their first arguments must share a device, even with no dimensions. */
static const struct {
    const char *name;
    int count;
} strict_operations[] = {
    {"addcdiv", 3},        {"addcmul", 2},          {"clamp", 3},      {"clamp_max", 2},
    {"clamp_min", 2},      {"complex", 2},          {"huber_loss", 2}, {"lerp", 2},
    {"logaddexp", 2},      {"logaddexp2", 2},       {"mse_loss", 2},   {"polar", 2},
    {"smooth_l1_loss", 2}, {"soft_margin_loss", 2},
};

static int count_strict_arguments(const Definition *definition) {
    for (int i = 0; i < COUNT_OF(strict_operations); i++)
        if (!strcmp(strict_operations[i].name, definition->name))
            return strict_operations[i].count;
    return 0;
}

/* Placement sees through an expansion, and refuses any other tensor with dimensions by itself. */
static bool shares_elements(const Tensor *x) {
    return x->storage->value->type.shape.rank == 0 || !view_is_injective(stored_view(x));
}

static Value *first_element(Tracer *t, Tensor *x) {
    Value *flags = ir_cast(t->b, storage_value(t, x->storage), DT_BOOL);
    return ir_view(t->b, flags, (View){.shape = SHAPE(1)});
}

void keep_host_scalars_apart(Tracer *t, const Definition *definition, Arguments arguments) {
    int strict_count = count_strict_arguments(definition);
    if (!in_user_code(t) || !(strict_count || definition->forms & POINTWISE))
        return;
    Tensor *on_host = NULL, *on_gpu = NULL;
    for (int i = 0; i < arguments.count; i++) {
        Object x = arguments.items[i].value;
        if (!is_tensor(x) || !dim_known_lt(0, shape_count(x.tensor->shape)))
            continue;
        Device device = tensor_device(t, x.tensor);
        if (device == DEVICE_CPU &&
            (x.tensor->shape.rank > 0 ? shares_elements(x.tensor) : i < strict_count))
            on_host = x.tensor;
        else if (device_is_gpu(device))
            on_gpu = x.tensor;
    }
    if (on_host && on_gpu)
        ir_concat(t->b, 2, (Value *[]){first_element(t, on_gpu), first_element(t, on_host)}, 0);
}
