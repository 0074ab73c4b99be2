/* Traces the description again with another number of rows, for frontend/rows/. */
#include <string.h>

#include "frontend/description/description.h"
#include "frontend/rows/layout.h"
#include "frontend/rows/rows.h"
#include "ir/flow.h"

/* The const that is this port's first size, if it is written as one. */
static const char *leading_const(const Model *model, const Json *port) {
    const Json *shape = json_get(port, "shape");
    const Json *first =
        shape->kind == JSON_ARRAY && shape->items.count ? shape->items.items[0] : NULL;
    const Variable *variable =
        first && first->kind == JSON_STRING ? scope_find(model->consts, first->string) : NULL;
    return variable && variable->value.kind == OBJ_INT ? first->string : NULL;
}

static bool leads_a_port(const Model *model, const Json *ports, const char *name) {
    JSON_EACH (port, ports)
        if (name && leading_const(model, port) && !strcmp(leading_const(model, port), name))
            return true;
    return false;
}

/* `batch`, or else the const that leads the most inputs and targets. NULL if none does. */
static const char *find_batch_const(Tracer *t, const Model *model) {
    const Json *json = model->description->json;
    const Json *lists[] = {json_get(json, "inputs"), json_get(json, "targets")};
    Table counts = {.arena = t->arena};
    const char *best = NULL;
    int most = 0;
    for (int i = 0; i < COUNT_OF(lists); i++)
        JSON_EACH (port, lists[i]) {
            const char *name = leading_const(model, port);
            if (!name)
                continue;
            if (!strcmp(name, "batch"))
                return name;
            if (!table_get(&counts, name))
                table_set(&counts, name, NEW(t->arena, int));
            int count = ++*(int *)table_get(&counts, name);
            if (count > most || (count == most && best && strcmp(name, best) < 0)) {
                best = name;
                most = count;
            }
        }
    return best;
}

static bool counts_rows_in(const Port *port, int64_t rows) {
    return port->type.shape.rank > port->is_complex && extent(port->type.shape, 0) % rows == 0;
}

static void replace_rows(Port *port, int64_t rows, int64_t new_rows) {
    Shape *shape = &port->type.shape;
    if (rows && counts_rows_in(port, rows))
        shape->dims[0] = DIM(extent(*shape, 0) / rows * new_rows);
}

void apply_probe_rows(const Model *model, Port *port) {
    replace_rows(port, model->literal_rows, model->probe_rows);
}

Object add_stand_ins(Tracer *t, const Model *model) {
    const Json *names = json_get(model->description->json, "outputs");
    Object results = new_list(t, 0, NULL);
    for (int i = 0; i < (names ? names->items.count : 1); i++) {
        Port port = model->stand_in->outputs.items[i];
        replace_rows(&port, model->stand_in_rows, model->probe_rows);
        sequence_append(t, results.sequence, add_input(t, &port));
    }
    return results;
}

/* The model at one size, made again by a tracer whose mistakes are none of the user's. */
typedef struct {
    Tracer *tracer;
    Model model;
    const char *batch_const;
    int64_t batch; /* the real value of that const */
    bool is_made;
    const Json *entry; /* the one of `entries` that is being traced, or NULL */
} Prober;

static void make_probed_model(Tracer *t, void *pointer) {
    Prober *prober = pointer;
    Model *model = &prober->model;
    Scope *consts = new_scope(t, NULL);
    define_sizes(t, consts, model->size);
    if (prober->batch_const)
        scope_set(t, consts, prober->batch_const, (Variable){SET, INT(model->probe_rows)});
    define_names(t, consts, model->description->consts);
    model->consts = consts;
    make_layers(t, model);
    declare_globals(t, model, model);
}

static void start_prober(Prober *prober, const Tracer *real) {
    Context *ctx = NEW(real->arena, Context);
    *ctx = *real->ctx;
    ctx->diagnostics = (__typeof__(ctx->diagnostics)){0};
    ctx->reported = (Table){.arena = ctx->arena};
    Tracer *t = prober->tracer = new_tracer(ctx);
    t->library = real->library;
    t->step_limit = real->step_limit;
    t->program->home = real->program->home;
    t->program->size_names = real->program->size_names;
    t->program->sizes = real->program->sizes;
    prober->is_made = attempt(t, make_probed_model, prober) && !ctx->error_count;
}

static void trace_probed_entry(Tracer *t, void *pointer) {
    const Prober *prober = pointer;
    trace_for_probe(t, &prober->model, prober->entry);
}

/* NULL if forward takes no other number of rows. A loss or a metric that does not is left out. */
static const Probe *trace_probe(Prober *prober, const Tracer *real, const Json *entry) {
    if (!prober->tracer)
        start_prober(prober, real);
    Tracer *t = prober->tracer;
    int earlier = t->program->functions.count;
    prober->entry = entry;
    bool is_whole = prober->is_made && attempt(t, trace_probed_entry, prober);
    if (t->program->functions.count == earlier)
        return NULL;
    Function *function = VEC_LAST(t->program->functions);
    const Json *names = json_get(entry ? entry : prober->model.description->json, "outputs");
    Probe *probe = NEW(t->arena, Probe);
    *probe = (Probe){function, names ? names->items.count : 1, prober->model.probe_rows};
    if (function->outputs.count < probe->forward_outputs)
        return NULL;
    if (!is_whole && !has_backward(function))
        drop_gradient_markers(function);
    return probe;
}

/* The rows of a batch: the const's, if that leads one of the ports, and else the first input's. */
static int64_t choose_rows(Prober *prober, const Function *function, bool has_const) {
    const Port *first = function->inputs.items;
    bool has_axis = function->inputs.count && counts_rows_in(first, 1);
    prober->model.literal_rows = !has_const && has_axis ? extent(first->type.shape, 0) : 0;
    return has_const ? prober->batch : prober->model.literal_rows;
}

static void follow_own_entry(Tracer *t, Prober *prober, const Model *model, Function *function) {
    const Json *entry = json_get(json_get(model->description->json, "entries"), function->name);
    bool has_const = leads_a_port(model, json_get(entry, "inputs"), prober->batch_const);
    int64_t rows = choose_rows(prober, function, has_const);
    const Probe *probe = rows > 1 ? trace_probe(prober, t, entry) : NULL;
    if (probe)
        allow_padding(analyze_rows(function, rows, probe));
}

static bool varies(const Value *value) {
    bool has_view = op_info(value->op)->form == FORM_VIEW;
    bool is_found =
        op_info(value->op)->form == FORM_DIM || (has_view && dim_varies(value->attr.view.offset));
    for (int axis = 0; axis < MAX_RANK; axis++)
        is_found |= dim_varies(value->type.shape.dims[axis]) ||
                    (has_view && dim_varies(value->attr.view.strides[axis]));
    return is_found;
}

static bool has_fixed_sizes(const Program *program, int size) {
    VEC_EACH (function, program->functions) {
        if (!((*function)->flags & ENTRY_INFERS) || (*function)->size != size)
            continue;
        VEC_EACH (value, (*function)->values)
            if (varies(*value))
                return false;
    }
    return true;
}

/* Gives the use that evaluation makes of its rows, with no function if there is no evaluation. */
static RowUse follow_size(Tracer *t, const Model *model) {
    Function *infer = program_function(t->program, ENTRY_INFER, model->size);
    Function *eval = program_function(t->program, ENTRY_EVAL, model->size);
    /* A library takes whole batches, and does not evaluate. */
    if (t->ctx->options.emit != EMIT_EXE || !has_fixed_sizes(t->program, model->size))
        return eval ? analyze_rows(eval, 0, NULL) : (RowUse){0};
    Prober prober = {.model = {.description = model->description, .size = model->size},
                     .batch_const = find_batch_const(t, model)};
    if (prober.batch_const)
        prober.batch = scope_find(model->consts, prober.batch_const)->value.integer;
    int64_t rows = choose_rows(&prober, eval ? eval : infer, prober.batch_const != NULL);
    prober.model.probe_rows = choose_probe_rows(t->program, model->size, rows);
    const Probe *probe = rows > 1 || (rows == 1 && eval) ? trace_probe(&prober, t, NULL) : NULL;
    if (rows > 1) {
        VEC_EACH (port, infer->inputs)
            port->has_rows = counts_rows_in(port, rows);
        allow_padding(analyze_rows(infer, rows, probe));
    }
    VEC_EACH (function, t->program->functions)
        if ((*function)->kind == ENTRY_INFER && (*function)->size == model->size &&
            *function != infer)
            follow_own_entry(t, &prober, model, *function);
    if (eval && rows > 0 && !probe) {
        /* Forward takes no other number of rows, but the loss and the metrics still may. */
        prober.model.stand_in = infer;
        prober.model.stand_in_rows = choose_rows(&prober, eval, prober.batch_const != NULL);
        probe = trace_probe(&prober, t, NULL);
    }
    return eval ? analyze_rows(eval, rows, probe) : (RowUse){0};
}

void follow_rows(Tracer *t, const Model *models) {
    int count = t->program->sizes.count;
    RowUse *evals = NEW_ARRAY(t->arena, RowUse, count);
    for (int size = 0; size < count; size++)
        evals[size] = follow_size(t, &models[size]);
    if (evals->function)
        judge_all_rows(evals, count);
}
