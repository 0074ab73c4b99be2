/*
 * Gives every value a device, and turns pins into copies or nothing.
 *
 * A sweep forwards binds each value to the device of its bound operands, and keeps the reason. A
 * sweep backwards finds the devices on which each free value is wanted. A last one builds the
 * function anew, with a clone of each free value on each of those devices.
 */
#include <string.h>

#include "ir/rewrite.h"
#include "passes/flow.h"
#include "passes/passes.h"
#include "passes/placement/placement.h"

static void follow(Placement *p, const Value *value, const Value *cause) {
    Site *site = site_of(p, value);
    site->device = site_of(p, cause)->device;
    site->root = site_of(p, cause)->root;
    site->cause = cause == value ? NULL : cause;
}

static void pin(Placement *p, const Value *value, Device device) {
    site_of(p, value)->device = device;
    site_of(p, value)->root = value;
}

static bool joins_from_host(const Placement *p, const Value *user, const Value *operand) {
    return may_join_from_host(user, operand) &&
           site_of(p, without_broadcast(operand))->device == DEVICE_CPU;
}

/* Arithmetic on zero-dimensional CPU tensors and plain numbers gives another. */
static bool is_host_arithmetic(const Placement *p, const Value *value) {
    for (int i = 0; i < value->arg_count; i++)
        if (value->args[i]->op != OP_CONSTANT && !joins_from_host(p, value, value->args[i]))
            return false;
    return value->type.shape.rank == 0;
}

/* After a conflict it goes on as if the suggested edit were made, to find the other mistakes. */
static void join_operands(Placement *p, const Value *value, Conflicts *conflicts) {
    Site *site = site_of(p, value);
    const Value *leader = site->device ? value : NULL, *scalar = NULL;
    for (int i = 0; i < value->arg_count; i++) {
        const Value *operand = value->args[i];
        const Site *theirs = site_of(p, operand);
        if (names_backward(operand))
            continue;
        if (!theirs->device) {
            site->leaning = site->leaning ? site->leaning : theirs->leaning;
        } else if (joins_from_host(p, value, operand)) {
            scalar = operand;
        } else if (!leader) {
            leader = operand;
        } else if (theirs->device != site_of(p, leader)->device) {
            VEC_PUSH(p->ctx->arena, *conflicts, conflict_between(p, value, leader, operand));
            leader = VEC_LAST(*conflicts).kept;
        }
    }
    if (leader)
        follow(p, value, leader);
    else if (scalar && is_host_arithmetic(p, value))
        follow(p, value, scalar);
    else if (scalar && !site->leaning)
        site->leaning = DEVICE_CPU;
}

/* Beside a free value, it is free too: `x.to(y.device)` is then a copy to wherever it is used. */
static void place_beside(Placement *p, const Value *value) {
    const Site *source = site_of(p, value->args[0]);
    if (site_of(p, value->args[1])->device)
        follow(p, value, value->args[1]);
    else
        site_of(p, value)->leaning = source->device ? source->device : source->leaning;
}

static void bind_values(Placement *p, Conflicts *conflicts) {
    const Function *function = p->function;
    /* Initial values are made where they are stored, as `module.to` would move them. */
    bool heeds_pins = function->kind != ENTRY_INIT && function->kind != ENTRY_RESET;
    VEC_EACH (item, function->values) {
        const Value *value = *item;
        if (op_info(value->op)->form == FORM_GLOBAL)
            pin(p, value, value->attr.global->device);
        if (!heeds_pins)
            continue;
        if (value->op == OP_INPUT)
            pin(p, value, function->inputs.items[value->attr.port].pin);
        else if (value->op == OP_PLACE && value->attr.pin.device)
            pin(p, value, value->attr.pin.device);
        else if (value->op == OP_PLACE || value->op == OP_GRADIENT)
            place_beside(p, value);
        else
            join_operands(p, value, conflicts);
    }
}

static Instance *instance_on(Placement *p, const Value *value, Device device) {
    Instance **link = &site_of(p, value)->instances;
    while (*link && (*link)->device != device)
        link = &(*link)->next;
    if (!*link) {
        *link = NEW(p->ctx->arena, Instance);
        (*link)->device = device;
    }
    return *link;
}

static void want_operands(Placement *p, const Value *value) {
    const Site *site = site_of(p, value);
    if (value->op == OP_GRADIENT) /* it takes its operands wherever they are */
        return;
    for (const Instance *instance = site->instances; instance; instance = instance->next) {
        const Value *user = site->device ? value : instance->user;
        for (int i = 0; i < read_count(value); i++) {
            if (site_of(p, value->args[i])->device || names_backward(value->args[i]))
                continue;
            Instance *wanted = instance_on(p, value->args[i], instance->device);
            wanted->user = user ? user : wanted->user;
        }
    }
}

static Device default_device(const Placement *p, const Value *value) {
    Device leaning = site_of(p, value)->leaning;
    return leaning ? leaning : p->function->program->home;
}

static void find_used_instances(Placement *p) {
    const Function *function = p->function;
    bool *is_output = NEW_ARRAY(p->ctx->arena, bool, function->id_limit);
    for (int id = function->values.count - 1; id >= 0; id--) {
        const Value *value = function->values.items[id];
        const Site *site = site_of(p, value);
        if (value_follows_operand(value))
            is_output[value->args[0]->id] = true;
        else if (site->device)
            instance_on(p, value, site->device);
        else if ((is_output[id] || value->op == OP_BACKWARD) && !site->instances)
            instance_on(p, value, default_device(p, value));
        want_operands(p, value);
    }
}

/*
 * A free value that nothing uses is kept only for its name. The users of a named view may read its
 * base directly, so such a view goes wherever the base is.
 */
static void find_named_instances(Placement *p) {
    for (int id = p->function->values.count - 1; id >= 0; id--) {
        const Value *value = p->function->values.items[id];
        const Site *site = site_of(p, value);
        if (site->names && !site->instances) {
            const Instance *base =
                value->op == OP_VIEW ? site_of(p, value->args[0])->instances : NULL;
            if (!base)
                instance_on(p, value, default_device(p, value));
            for (; base; base = base->next)
                instance_on(p, value, base->device)->user = base->user;
        }
        want_operands(p, value);
    }
}

typedef struct {
    Placement *placement;
    const bool *live; /* by id, if copies are being inserted; else NULL */
    Values args;
} Rebuild;

/* `operand` on the builder's device, copied there once if it is bound to another. */
static Value *fetch(Rebuild *r, Builder *b, const Value *user, const Value *operand) {
    Placement *p = r->placement;
    if (names_backward(operand))
        return site_of(p, operand)->instances->value;
    Instance *instance = instance_on(p, operand, b->device);
    if (!site_of(p, operand)->device || site_of(p, operand)->device == b->device)
        return instance->value;
    const Value *source = without_broadcast(operand);
    Instance *copy = instance_on(p, source, b->device);
    bool is_scalar = joins_from_host(p, user, operand);
    /* Users under other guards share the copy. */
    Builder beside = {b->function, b->origin, b->device, source->guard};
    if (!copy->value)
        copy->value = ir_copy(&beside, site_of(p, source)->instances->value, is_scalar);
    if (!copy->user && r->live && r->live[user->id]) {
        copy->user = user;
        if (!is_scalar && user->op != OP_PLACE && site_of(p, source)->device != b->device)
            report_transfer(p, source, user, b->device);
    }
    beside.guard = operand->guard;
    if (!instance->value)
        instance->value = ir_clone(&beside, operand, &copy->value);
    return instance->value;
}

/* A free input has a clone on each device that uses it, and its gradient is the sum of theirs. */
static Value *rebuild_gradient(const Placement *p, Builder *b, const Value *gradient) {
    const Site *input = site_of(p, gradient->args[1]);
    Value *backward = site_of(p, gradient->args[0])->instances->value, *total = NULL;
    for (const Instance *i = input->instances; i; i = input->device ? NULL : i->next) {
        Builder beside = {b->function, b->origin, i->device, b->guard};
        Value *share = ir_clone(&beside, gradient, (Value *[]){backward, i->value});
        share = ir_copy(b, share, false);
        total = total ? ir_add(b, total, share) : share;
    }
    return total ? total : ir_full(b, gradient->type, 0);
}

static void rebuild_value(Rebuild *r, Function *function, const Value *value) {
    Placement *p = r->placement;
    if (value_follows_operand(value))
        instance_on(p, value, site_of(p, value->args[0])->instances->device);
    for (Instance *made = site_of(p, value)->instances; made; made = made->next) {
        Builder b = {function, value->origin, made->device, value->guard};
        if (value->op == OP_GRADIENT) {
            made->value = rebuild_gradient(p, &b, value);
            continue;
        }
        r->args.count = 0;
        for (int i = 0; i < read_count(value); i++)
            VEC_PUSH(p->ctx->arena, r->args, fetch(r, &b, value, value->args[i]));
        made->value = value->op == OP_PLACE ? r->args.items[0] : ir_clone(&b, value, r->args.items);
    }
}

/* `p->function` is a copy of `function` that keeps the traced values and bindings. */
static void rebuild(Placement *p, Function *function, bool inserts_copies) {
    const Function *traced = p->function;
    Rebuild r = {.placement = p, .live = inserts_copies ? find_live_values(traced) : NULL};
    function->values = (Values){0};
    function->id_limit = 0;
    VEC_EACH (value, traced->values)
        rebuild_value(&r, function, *value);

    memset(&function->bindings, 0, sizeof function->bindings);
    VEC_EACH (old, traced->bindings) {
        const Site *site = site_of(p, old->value);
        /* A bound value's later instances are copies, which `explain` lists apart. */
        for (const Instance *i = site->instances; i; i = site->device ? NULL : i->next) {
            Binding binding = *old;
            binding.value = i->value;
            binding.reason = placement_reason(p, old->value, i);
            VEC_PUSH(p->ctx->arena, function->bindings, binding);
        }
    }
}

/* Every input gets a name, the unused ones too, ahead of the variables. */
static void bind_inputs(Function *function) {
    Arena *arena = function->program->ctx->arena;
    Value **inputs = NEW_ARRAY(arena, Value *, function->inputs.count);
    VEC_EACH (value, function->values)
        if ((*value)->op == OP_INPUT)
            inputs[(*value)->attr.port] = *value;
    __typeof__(function->bindings) variables = function->bindings;
    memset(&function->bindings, 0, sizeof function->bindings);
    for (int i = 0; i < function->inputs.count; i++) {
        const Port *port = &function->inputs.items[i];
        Builder b = {.function = function};
        ir_bind(&b, port->name, inputs[i] ? inputs[i] : ir_input(&b, i), port->span);
        VEC_LAST(function->bindings).is_complex = port->is_complex;
        VEC_LAST(function->bindings).has_rows = port->has_rows;
    }
    VEC_EACH (binding, variables)
        VEC_PUSH(arena, function->bindings, *binding);
}

static void add_name(Placement *p, const Value *value, const Binding *binding) {
    Name *name = NEW(p->ctx->arena, Name);
    *name = (Name){binding, site_of(p, value)->names};
    site_of(p, value)->names = name;
}

static Placement *start_placement(Function *function) {
    Context *ctx = function->program->ctx;
    bind_inputs(function);
    Placement *p = NEW(ctx->arena, Placement);
    *p = (Placement){ctx, arena_copy(ctx->arena, function, sizeof *function),
                     NEW_ARRAY(ctx->arena, Site, function->id_limit)};
    for (int i = function->bindings.count - 1; i >= 0; i--) {
        const Binding *binding = &function->bindings.items[i];
        add_name(p, binding->value, binding);
        if (binding->value->op == OP_VIEW)
            add_name(p, binding->value->args[0], binding);
    }
    return p;
}

void place_values(Program *program) {
    Conflicts conflicts = {0};
    VEC_EACH (function, program->functions) {
        if ((*function)->kind == ENTRY_SCHEDULE)
            continue;
        Placement *p = start_placement(*function);
        bind_values(p, &conflicts);
        bool inserts_copies =
            program->ctx->options.transfers == TRANSFERS_INSERT && conflicts.count > 0;
        if (inserts_copies) {
            minimise_transfers(p);
            conflicts.count = 0;
        }
        if (conflicts.count == 0) {
            find_used_instances(p);
            find_named_instances(p);
            rebuild(p, *function, inserts_copies);
        }
    }
    report_conflicts(program->ctx, conflicts);
    mark_conflicts(program, conflicts);
    program->stage = STAGE_PLACED;
}
