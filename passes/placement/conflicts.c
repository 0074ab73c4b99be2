/* Placement in words: conflicts as two chains and an edit, inserted copies, and reasons. */
#include <ctype.h>
#include <fnmatch.h>
#include <string.h>

#include "passes/placement/placement.h"

static bool same_span(Span a, Span b) {
    return a.line == b.line && a.column == b.column && a.length == b.length;
}

static bool lies_within(Span inner, Span outer) {
    return inner.line == outer.line && inner.column >= outer.column &&
           inner.column + inner.length <= outer.column + outer.length;
}

/* `q`, for `blocks.0.forward.q`. */
static const char *variable_name(const Name *name) {
    const char *dot = strrchr(name->binding->name, '.');
    return dot ? dot + 1 : name->binding->name;
}

static const Value *without_views(const Value *value) {
    while (value->op == OP_VIEW)
        value = value->args[0];
    return value;
}

static bool is_global(const Value *value) {
    return op_info(value->op)->form == FORM_GLOBAL;
}

/* What users call this value, or NULL. */
static const char *own_name(const Placement *p, const Value *value) {
    if (is_global(value))
        return value->attr.global->name;
    return site_of(p, value)->names ? variable_name(site_of(p, value)->names) : NULL;
}

/* A value's name, or else its expression. */
static const char *quoted(const Placement *p, const Value *value) {
    enum { LONGEST_QUOTE = 40 };
    const char *name = own_name(p, value);
    Span span = value->origin->span;
    if (!name && span.length <= LONGEST_QUOTE)
        name = source_text(p->ctx, span);
    if (name && *name)
        return arena_printf(p->ctx->arena, "`%s`", name);
    return arena_printf(p->ctx->arena, "the value from line %d", span.line);
}

/* How a message calls an operand of `user`: the operation's own first steps are looked through. */
static const char *describe(const Placement *p, const Value *value, const Value *user) {
    while (!own_name(p, value) && site_of(p, value)->cause &&
           (value->op == OP_VIEW || same_span(value->origin->span, user->origin->span)))
        value = site_of(p, value)->cause;
    return quoted(p, value);
}

/* The text that gave a root its device. */
static Span root_span(const Placement *p, const Value *root) {
    if (root->op == OP_INPUT)
        return p->function->inputs.items[root->attr.port].pin_span;
    if (!is_global(root))
        return root->origin->span;
    const Global *global = root->attr.global;
    return global->device_span.line ? global->device_span : global->span;
}

Conflict conflict_between(const Placement *p, const Value *user, const Value *first,
                          const Value *second) {
    bool blames_first = site_of(p, second)->device == p->function->program->home;
    const Value *stray = blames_first ? first : second, *other = blames_first ? second : first;
    /* Data goes to the weights, and not the reverse. */
    bool stray_stays =
        stray == user || (is_global(without_views(stray)) && !is_global(without_views(other)));
    return (Conflict){
        .placement = p,
        .user = user,
        .moved = stray_stays ? other : stray,
        .kept = stray_stays ? stray : other,
        .culprit = site_of(p, stray)->root,
    };
}

/* A sentence on why an input or a global has its device. */
static const char *declared_reason(const Placement *p, const Value *root) {
    Arena *arena = p->ctx->arena;
    const char *device = device_name(site_of(p, root)->device);
    if (root->op == OP_INPUT)
        return arena_printf(arena, "the input `%s` is pinned to %s",
                            p->function->inputs.items[root->attr.port].name, device);
    const Global *global = root->attr.global;
    if (global->device_span.line || global->device != p->function->program->home)
        return arena_printf(arena, "`%s` is put on %s by its layer's `device`", global->name,
                            device);
    return arena_printf(arena, "`%s` lives on the home device, %s", global->name, device);
}

/* The named values from an operand back to its root, at most one for each line. */
static Values named_steps(const Placement *p, const Value *operand) {
    Table lines = {.arena = p->ctx->arena};
    Values steps = {0};
    for (const Value *value = operand; value; value = site_of(p, value)->cause) {
        if (!site_of(p, value)->names || is_global(value) || value->op == OP_INPUT)
            continue;
        void **seen = table_slot(&lines, &value->origin->span.line, sizeof(int));
        if (!*seen)
            VEC_PUSH(p->ctx->arena, steps, p->function->values.items[value->id]);
        *seen = &lines;
    }
    return steps;
}

/* A note for each variable between an operand and its root; a long chain keeps its two ends. */
static void add_chain(const Conflict *c, Diagnostic *d, const Value *operand) {
    enum { STEPS_AT_EACH_END = 2 };
    const Placement *p = c->placement;
    const Value *root = site_of(p, operand)->root, *pinned = root;
    const char *device = device_name(site_of(p, operand)->device);
    Values steps = named_steps(p, operand);
    if (root->op == OP_PLACE && steps.count &&
        VEC_LAST(steps)->origin->span.line == root->origin->span.line)
        pinned = steps.items[--steps.count];
    for (int i = 0; i < steps.count; i++) {
        if (i >= STEPS_AT_EACH_END && i < steps.count - STEPS_AT_EACH_END)
            continue;
        const Value *step = steps.items[i],
                    *source = i + 1 < steps.count ? steps.items[i + 1] : pinned;
        add_note(p->ctx, d, step->origin->span, "`%s` gets %s from %s here", own_name(p, step),
                 device, quoted(p, source));
    }
    if (root->op == OP_PLACE)
        add_note(p->ctx, d, root_span(p, root), "%s is pinned to %s by `%s` here",
                 own_name(p, pinned) ? quoted(p, pinned) : "it", device, root->attr.pin.spelling);
    else
        add_note(p->ctx, d, root_span(p, root), "%s", declared_reason(p, root));
}

static bool is_word_character(char c) {
    return isalnum((unsigned char)c) || c == '_' || (c & 0x80);
}

/* `text` with `suffix` after each use of a variable, or NULL if it has none. */
static const char *suffix_variable(Arena *arena, const char *text, const char *name,
                                   const char *suffix) {
    Text edited = {.arena = arena};
    size_t length = strlen(name);
    const char *rest = text;
    for (const char *at = strstr(text, name); at; at = strstr(at + length, name)) {
        bool is_inside = at > text && (is_word_character(at[-1]) || at[-1] == '.');
        bool is_keyword = at[length] == '=' && at[length + 1] != '=';
        if (is_inside || is_keyword || is_word_character(at[length]))
            continue;
        text_printf(&edited, "%.*s%s", (int)(at + length - rest), rest, suffix);
        rest = at + length;
    }
    text_append(&edited, rest);
    return rest == text ? NULL : text_string(&edited);
}

/* `text`, in brackets unless a method call can follow it as it is. */
static const char *as_receiver(Arena *arena, const char *text) {
    int depth = 0;
    for (const char *c = text; *c; c++) {
        depth += (*c == '(' || *c == '[') - (*c == ')' || *c == ']');
        if (depth == 0 && !is_word_character(*c) && !strchr(".)]", *c))
            return arena_printf(arena, "(%s)", text);
    }
    return text;
}

static const char *suffix_part(Context *ctx, Span whole, Span part, const char *suffix) {
    int end = part.column + part.length;
    Span before = {whole.line, whole.column, part.column - whole.column};
    Span after = {whole.line, end, whole.column + whole.length - end};
    return arena_printf(ctx->arena, "%s%s%s%s", source_text(ctx, before),
                        as_receiver(ctx->arena, source_text(ctx, part)), suffix,
                        source_text(ctx, after));
}

/* The cause of a step inside the conflict's own operation, if it has no other root; else NULL. */
static const Value *sole_source(const Placement *p, const Value *value, Span operation) {
    if (value->op != OP_VIEW && !same_span(value->origin->span, operation))
        return NULL;
    for (int i = 0; i < value->arg_count; i++)
        if (site_of(p, value->args[i])->device &&
            site_of(p, value->args[i])->root != site_of(p, value)->root)
            return NULL;
    return site_of(p, value)->cause;
}

/* The span of a write is its target: an edit needs the rest of the statement too. */
static Span editable_span(Context *ctx, Span span) {
    enum { LONGEST_REST = 200 };
    const char *rest = source_text(ctx, (Span){span.line, span.column + span.length, LONGEST_REST});
    const char *mark = rest + strspn(rest, " ");
    if (mark[0] != '=' || mark[1] == '=')
        return span;
    for (const char *c = rest; *c && (*c != '"' || c[-1] == '\\'); c++)
        span.length += (*c & 0xc0) != 0x80;
    return span;
}

/* The conflict's expression with `suffix` after the moved operand, or NULL if it is not in sight.
 */
static const char *suffix_operand(const Conflict *c, Span span, const char *suffix) {
    const Placement *p = c->placement;
    Span operation = c->user->origin->span;
    const char *text = source_text(p->ctx, span);
    for (const Value *value = c->moved; value; value = sole_source(p, value, operation)) {
        if (lies_within(value->origin->span, span) && !same_span(value->origin->span, operation))
            return suffix_part(p->ctx, span, value->origin->span, suffix);
        const char *edited = NULL;
        for (const Name *name = site_of(p, value)->names; name && !edited; name = name->next)
            edited = suffix_variable(p->ctx->arena, text, variable_name(name), suffix);
        if (edited)
            return edited;
    }
    return NULL;
}

static const char *copy_edit(const Conflict *c) {
    const Placement *p = c->placement;
    Arena *arena = p->ctx->arena;
    Device to = site_of(p, c->kept)->device;
    const char *suffix = to == p->function->program->home
                             ? ".to(device)"
                             : arena_printf(arena, ".to('%s')", device_name(to));
    Span span = editable_span(p->ctx, c->user->origin->span);
    const char *edited = suffix_operand(c, span, suffix);
    if (!edited)
        return arena_printf(arena, "copy %s with `%s`", describe(p, c->moved, c->user), suffix);
    return arena_printf(arena, "replace `%s` with `%s`", source_text(p->ctx, span), edited);
}

/* `torch.DoubleTensor(x)` is nearly always meant as a cast alone. NULL for any other pin. */
static const char *cast_edit(const Placement *p, const Value *root) {
    if (root->op != OP_PLACE || !site_of(p, root->args[0])->device)
        return NULL;
    Arena *arena = p->ctx->arena;
    const char *spelling = root->attr.pin.spelling;
    const char *call = source_text(p->ctx, root->origin->span);
    size_t prefix = strlen(spelling), length = strlen(call);
    if (fnmatch("torch.*[a-z]Tensor", spelling, 0) != 0 || strncmp(call, spelling, prefix) != 0 ||
        call[prefix] != '(')
        return NULL;
    const char *argument = arena_string(arena, call + prefix + 1, length - prefix - 2);
    const char *type = strrchr(spelling, '.') + 1;
    return arena_printf(arena, "replace `%s` with `%s.%c%.*s()`, which keeps the device", call,
                        as_receiver(arena, argument), tolower(*type),
                        (int)(strstr(type, "Tensor") - type - 1), type + 1);
}

static const char *conflict_help(const Conflict *c, bool recurs) {
    Arena *arena = c->placement->ctx->arena;
    const char *cast = cast_edit(c->placement, c->culprit);
    if (cast)
        return cast;
    const char *unpin = c->culprit->op == OP_PLACE
                            ? arena_printf(arena, "drop `%s`", c->culprit->attr.pin.spelling)
                            : "drop that `device` key";
    if (recurs)
        return arena_printf(arena, "%s, or add a `.to(...)` at each place where they meet", unpin);
    return arena_printf(arena, "%s, or %s", copy_edit(c), unpin);
}

static Diagnostic *report_conflict(const Conflict *c) {
    const Placement *p = c->placement;
    const Origin *origin = c->user->origin;
    Diagnostic *d =
        report_error(p->ctx, CODE_DEVICE_CONFLICT, origin->span, "%s is on %s, but %s is on %s",
                     describe(p, c->moved, c->user), device_name(site_of(p, c->moved)->device),
                     describe(p, c->kept, c->user), device_name(site_of(p, c->kept)->device));
    for (; origin->caller; origin = origin->caller)
        if (origin->caller->span.line && !same_span(origin->caller->span, origin->span))
            add_note(p->ctx, d, origin->caller->span, "in `%s`, called here", origin->scope);
    add_chain(c, d, c->moved);
    add_chain(c, d, c->kept);
    add_help(p->ctx, d, "%s", conflict_help(c, false));
    return d;
}

void report_conflicts(Context *ctx, Conflicts conflicts) {
    enum { MOST_NOTES = 16 };
    Table by_culprit = {.arena = ctx->arena}, told = {.arena = ctx->arena};
    VEC_EACH (c, conflicts) {
        Span span = c->user->origin->span, culprit = root_span(c->placement, c->culprit);
        void **is_told = table_slot(&told, &span, sizeof span);
        if (*is_told)
            continue;
        *is_told = c;
        Diagnostic **d = (Diagnostic **)table_slot(&by_culprit, &culprit, sizeof culprit);
        if (!*d) {
            *d = report_conflict(c);
        } else if ((*d)->notes.count < MOST_NOTES) {
            add_note(ctx, *d, span, "the two devices meet again here");
            add_help(ctx, *d, "%s", conflict_help(c, true));
        }
    }
}

static void mark_chain(const Placement *p, ConflictMark *marks, const Value *value) {
    for (; value && !marks[value->id].is_on_chain; value = site_of(p, value)->cause)
        marks[value->id].is_on_chain = true;
}

void mark_conflicts(Program *program, Conflicts conflicts) {
    if (!conflicts.count)
        return;
    const Placement *p = conflicts.items[0].placement;
    ConflictMark *marks = NEW_ARRAY(p->ctx->arena, ConflictMark, p->function->id_limit);
    VEC_EACH (value, p->function->values)
        marks[(*value)->id].device = site_of(p, *value)->device;
    VEC_EACH (c, conflicts) {
        if (c->placement != p)
            break;
        mark_chain(p, marks, c->moved);
        mark_chain(p, marks, c->kept);
        marks[c->user->id].is_on_chain = marks[c->user->id].is_meeting = true;
    }
    program->conflicting = p->function;
    program->conflict_marks = marks;
}

void report_transfer(const Placement *p, const Value *value, const Value *user, Device to) {
    Span span = value->origin->span.line ? value->origin->span : user->origin->span;
    Diagnostic *d =
        report_warning(p->ctx, CODE_TRANSFER, span, "%s is copied from %s to %s (%lld bytes)",
                       describe(p, value, user), device_name(site_of(p, value)->device),
                       device_name(to), (long long)type_bytes(value->type));
    if (!same_span(span, user->origin->span))
        add_note(p->ctx, d, user->origin->span, "this runs on %s", device_name(to));
    add_help(p->ctx, d, "a `.to('%s')` makes the copy explicit", device_name(to));
}

/* What binds a value, as the object of a sentence. */
static const char *root_phrase(const Placement *p, const Value *root) {
    if (!root)
        return "the cut that `--transfers insert` chose";
    if (root->op == OP_PLACE)
        return arena_printf(p->ctx->arena, "`%s` on line %d", root->attr.pin.spelling,
                            root->origin->span.line);
    if (root->op == OP_INPUT)
        return arena_printf(p->ctx->arena, "the `device` of the input `%s`",
                            p->function->inputs.items[root->attr.port].name);
    return arena_printf(p->ctx->arena, "`%s`", root->attr.global->name);
}

const char *placement_reason(const Placement *p, const Value *value, const Instance *instance) {
    Arena *arena = p->ctx->arena;
    const Site *site = site_of(p, value);
    if (site->device) {
        bool is_pin = site->root == value && !is_global(value);
        return arena_printf(arena, "%s %s", is_pin ? "pinned by" : "follows",
                            root_phrase(p, site->root));
    }
    if (instance->user)
        return arena_printf(arena, "free: made for line %d, which follows %s",
                            instance->user->origin->span.line,
                            root_phrase(p, site_of(p, instance->user)->root));
    return instance->device == p->function->program->home && !site->leaning
               ? "free, and nothing constrains it: the home device"
               : "free, and nothing constrains it: made where that saves a copy";
}
