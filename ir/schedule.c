#include "ir/schedule.h"

#include "ir/verify.h"

Region global_region(const Global *global) {
    switch (global->kind) {
    case GLOBAL_STATE: return REGION_STATE;
    case GLOBAL_OPTIMIZER: return REGION_OPTIMIZER;
    case GLOBAL_GRADIENT: return REGION_GRADIENTS;
    case GLOBAL_DERIVED: return REGION_DERIVED;
    case GLOBAL_PARAMETER:
    case GLOBAL_BUFFER: break;
    }
    return REGION_WEIGHTS;
}

const char *region_name(Region region) {
    static const char *const names[REGION_COUNT] = {
        "weights",   "derived", "state",  "optimizer", "gradients",
        "constants", "control", "faults", "inputs",    "scratch",
    };
    return names[region];
}

/* A dynamic index is checked at 0: OP_CHECK keeps the rest of it in range. */
static bool access_fits(const Launch *launch, const Access *access) {
    const Kernel *kernel = launch->kernel;
    const Argument *argument = &launch->args.items[access->param];
    int64_t first, last, size = dtype_bytes(kernel->params.items[access->param].dtype);
    view_bounds(affine_view(kernel, &access->index), &first, &last);
    return argument->offset + first * size >= 0 &&
           argument->offset + (last + 1) * size <= argument->buffer->bytes;
}

static bool launch_is_sound(const Launch *launch) {
    const Kernel *kernel = launch->kernel;
    bool is_sound = launch->args.count == (kernel ? kernel->params.count : 2);
    VEC_EACH (argument, launch->args)
        is_sound &= kernel ? argument->buffer->device == launch->device
                           : argument->offset + launch->copy_bytes <= argument->buffer->bytes;
    if (!kernel || !is_sound)
        return is_sound;
    VEC_EACH (expr, kernel->exprs)
        if (expr->kind == EXPR_LOAD || expr->kind == EXPR_CHECK)
            is_sound &= access_fits(launch, &expr->access);
    VEC_EACH (store, kernel->stores)
        is_sound &= access_fits(launch, &store->access);
    return is_sound;
}

void verify_schedules(const Program *program) {
    VEC_EACH (function, program->functions)
        VEC_EACH (launch, (*function)->schedule->launches)
            if (!launch_is_sound(launch))
                internal_error(program->ctx, "a launch for line %d of %s does not fit its buffers",
                               launch->origin->span.line, entry_name((*function)->kind));
}
