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
    return variable && (variable->value.kind == OBJ_INT || variable->value.kind == OBJ_SIZE)
               ? first->string
               : NULL;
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
    return port->type.shape.rank > port->is_complex && !dim_varies(port->type.shape.dims[0]) &&
           extent(port->type.shape, 0) % rows == 0;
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
    int row_slot;  /* in place of those two: the size with a range that counts the rows, or -1 */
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

/* Traces again, and gives a graph for each part of the ranges. */
static Functions trace_probes(Prober *prober, const Tracer *real, const Json *entry) {
    if (!prober->tracer)
        start_prober(prober, real);
    Tracer *t = prober->tracer;
    int earlier = t->program->functions.count;
    prober->entry = entry;
    bool is_whole = prober->is_made && attempt(t, trace_probed_entry, prober);
    Functions parts = {0};
    for (int i = earlier; i < t->program->functions.count; i++)
        VEC_PUSH(t->arena, parts, t->program->functions.items[i]);
    if (!is_whole && parts.count && !has_backward(VEC_LAST(parts)))
        drop_gradient_markers(VEC_LAST(parts));
    return parts;
}

/* A part for one row, as `squeeze()` makes it, is compared with the part for two. */
static bool has_usual_sizes_of(const Prober *prober, const Function *part,
                               const Function *function) {
    SizeRanges ranges = function_ranges(part), others = function_ranges(function);
    for (int i = 0; i < ranges.count; i++) {
        int64_t usual = MAX(others.items[i].usual, i == prober->row_slot ? 2 : 0);
        if (usual < ranges.items[i].min || usual > ranges.items[i].max)
            return false;
    }
    return true;
}

/* NULL if forward takes no other number of rows. A loss or a metric that does not is left out. */
static const Probe *probe_for(const Prober *prober, Functions parts, const Function *function) {
    const Json *entry = prober->entry ? prober->entry : prober->model.description->json;
    const Json *names = json_get(entry, "outputs");
    int outputs = names ? names->items.count : 1;
    int64_t rows = prober->model.probe_rows;
    VEC_EACH (part, parts)
        if (has_usual_sizes_of(prober, *part, function) && (*part)->outputs.count >= outputs) {
            Probe probe = {take_sample(*part, prober->row_slot, rows), outputs, rows};
            return arena_copy(prober->tracer->arena, &probe, sizeof probe);
        }
    return NULL;
}

/* The rows of a batch: the const's, if that leads one of the ports, and else the first input's. */
static int64_t choose_rows(Prober *prober, const Function *function, bool has_const) {
    const Port *first = function->inputs.items;
    bool has_axis = function->inputs.count && counts_rows_in(first, 1);
    prober->model.literal_rows = !has_const && has_axis ? extent(first->type.shape, 0) : 0;
    return has_const ? prober->batch : prober->model.literal_rows;
}

static RowUse analyze(const Prober *prober, Function *function, int64_t rows, const Probe *probe) {
    if (probe)
        function->too_few_rows = find_too_few_rows(function, rows, probe);
    return analyze_rows(function, take_sample(function, prober->row_slot, rows), rows, probe);
}

static bool is_fixed(const Function *function) {
    VEC_EACH (value, function->values)
        if (value_varies(*value))
            return false;
    return function->ranges.count == 0;
}

static void follow_own_entry(Tracer *t, Prober *prober, const Model *model, Function *function) {
    const Json *entry = json_get(json_get(model->description->json, "entries"), function->name);
    bool has_const = leads_a_port(model, json_get(entry, "inputs"), prober->batch_const);
    int64_t rows = choose_rows(prober, function, has_const);
    const Probe *probe =
        rows > 1 ? probe_for(prober, trace_probes(prober, t, entry), function) : NULL;
    if (probe)
        allow_padding(analyze(prober, function, rows, probe));
}

static bool has_output_from_data(const Function *function) {
    VEC_EACH (port, function->outputs) {
        const Symbol *last = dim_last_symbol(shape_count(port->type.shape));
        if (last && last->is_from_data)
            return true;
    }
    return false;
}

/* Sets what the probe changes, and gives the rows that a batch is taken to have. */
static int64_t find_rows(Tracer *t, Prober *prober, const Model *model, const Function *function) {
    const char *name = find_batch_const(t, model);
    const Port *first = function->inputs.items;
    Dim rows = name ? dim_of_object(scope_find(model->consts, name)->value)
               : function->inputs.count && first->type.shape.rank ? first->type.shape.dims[0]
                                                                  : DIM(0);
    const Symbol *symbol = dim_last_symbol(rows);
    prober->row_slot = symbol ? symbol->slot : -1;
    if (symbol)
        return MAX(symbol->usual, 2);
    prober->batch_const = name;
    prober->batch = dim_fixed(rows);
    return choose_rows(prober, function, name != NULL);
}

static void follow_inference(Tracer *t, Prober *prober, const Model *model, int64_t rows,
                             Functions parts) {
    VEC_EACH (item, t->program->functions) {
        Function *infer = *item;
        if (infer->kind != ENTRY_INFER || infer->size != model->size)
            continue;
        if (is_named_entry(infer)) {
            follow_own_entry(t, prober, model, infer);
            prober->entry = NULL;
            continue;
        }
        const Probe *probe = probe_for(prober, parts, infer);
        VEC_EACH (port, infer->inputs)
            port->has_rows = rows > 1 && counts_rows_in(port, rows);
        if (rows > 1 && (probe || is_fixed(infer)))
            allow_padding(analyze(prober, infer, rows, probe));
    }
}

/*
 * One row may take another way than several, so that nothing of a metric is known. The probe alone
 * then tells whether it is sums, and so must not become a mean of batches.
 */
static void find_missed_sums(RowUse *use, const Probe *probe) {
    RowUse own = analyze_rows(probe->sample.function, probe->sample, probe->rows, probe);
    for (int i = probe->forward_outputs; i < own.function->outputs.count; i++)
        for (int port = 0; port < use->function->outputs.count; port++)
            if (!strcmp(use->function->outputs.items[port].name,
                        own.function->outputs.items[i].name))
                use->outputs[port].is_sums |= own.outputs[i].is_sums;
}

static RowUse follow_evaluation(const Prober *prober, Function *eval, int64_t rows,
                                const Probe *probe) {
    bool has_range = prober->row_slot >= 0;
    if (has_range && function_ranges(eval).items[prober->row_slot].max == 1)
        rows = 1;
    RowUse use = analyze(prober, eval, probe || is_fixed(eval) ? rows : 0, probe);
    if (probe && rows == 1)
        find_missed_sums(&use, probe);
    /* A range takes a short batch as it is. */
    for (int port = 0; has_range && port < eval->outputs.count; port++)
        use.outputs[port].mixing = MIXING_UNKNOWN;
    return use;
}

typedef VEC(RowUse) RowUses;

static bool is_prime(int64_t number) {
    for (int64_t factor = 2; factor <= number / factor; factor++)
        if (number % factor == 0)
            return false;
    return true;
}

static bool divides_a_size(Functions graphs, int64_t prime) {
    VEC_EACH (function, graphs)
        VEC_EACH (value, (*function)->values) {
            int64_t count = element_count((*value)->type.shape);
            if (count && count % prime == 0)
                return true;
        }
    return false;
}

/* The least number of rows above `rows` that a probe of these graphs can have. */
static int64_t choose_probe_rows(Functions graphs, int64_t rows) {
    int64_t prime = MAX(rows + 1, 3);
    while (!is_prime(prime) || divides_a_size(graphs, prime))
        prime++;
    return prime;
}

static int64_t find_probe_rows(Tracer *t, const Prober *prober, int64_t rows) {
    Functions graphs = {0};
    VEC_EACH (function, t->program->functions)
        if ((*function)->flags & ENTRY_INFERS && (*function)->size == prober->model.size)
            VEC_PUSH(t->arena, graphs, take_sample(*function, prober->row_slot, rows).function);
    return choose_probe_rows(graphs, rows);
}

/* Adds the use that each variant of evaluation makes of its rows. */
static void follow_size(Tracer *t, const Model *model, RowUses *evals) {
    Function *infer = program_function(t->program, ENTRY_INFER, model->size);
    Function *eval = program_function(t->program, ENTRY_EVAL, model->size);
    Prober prober = {.model = {.description = model->description,
                               .size = model->size,
                               .usual_consts = model->usual_consts}};
    int64_t rows = find_rows(t, &prober, model, eval ? eval : infer);
    /* A library takes whole batches, and does not evaluate. */
    bool is_program = t->ctx->options.emit == EMIT_EXE;
    bool pads = is_program && prober.row_slot < 0;
    bool judges =
        is_program && rows > 0 && eval && (pads || json_get(model->description->json, "metrics"));
    if (judges || pads)
        prober.model.probe_rows = find_probe_rows(t, &prober, rows);
    Functions parts =
        judges || (pads && rows > 1) ? trace_probes(&prober, t, NULL) : (Functions){0};
    const Probe *probe = probe_for(&prober, parts, infer);
    if (pads)
        follow_inference(t, &prober, model, rows, parts);
    if (judges && !probe && pads && !has_output_from_data(infer)) {
        /* Forward takes no other number of rows, but the loss and the metrics still may. */
        prober.model.stand_in = infer;
        prober.model.stand_in_rows = choose_rows(&prober, eval, prober.batch_const != NULL);
        parts = trace_probes(&prober, t, NULL);
    }
    VEC_EACH (item, t->program->functions) {
        Function *variant = *item;
        if (variant->kind != ENTRY_EVAL || variant->size != model->size)
            continue;
        probe = judges ? probe_for(&prober, parts, variant) : NULL;
        VEC_PUSH(t->arena, *evals, follow_evaluation(&prober, variant, judges ? rows : 0, probe));
    }
}

void follow_rows(Tracer *t, const Model *models) {
    RowUses evals = {0};
    for (int size = 0; size < t->program->sizes.count; size++)
        follow_size(t, &models[size], &evals);
    if (evals.count)
        judge_all_rows(evals.items, evals.count);
}
