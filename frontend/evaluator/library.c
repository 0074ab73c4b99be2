/* Gathers the rows, the .torch files and the constants into one table of dotted names. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "frontend/evaluator/module.h"
#include "frontend/frontend.h"
#include "ir/embed.h"

/* The text files of frontend/, by their paths from there. */
extern const EmbeddedFile library_files[];

#define FAMILY(name) extern const Operation name##_operations[];
#include "frontend/ops/families.def"
#undef FAMILY

typedef struct {
    const char *family, *space, *name;
    Object value;
} Entry;

struct Library {
    Table table;
    VEC(Entry *) entries;
    VEC(const Body *) bodies; /* of the .torch files */
    const char *family;       /* that is being loaded */
};

static const struct {
    const char *name;
    Forms form;
    const char *space; /* NULL for a flag that is no place */
} form_table[] = {
    {"TORCH", TORCH, "torch"},
    {"FUNCTIONAL", FUNCTIONAL, "F"},
    {"METHOD", METHOD, "Tensor"},
    {"PROPERTY", PROPERTY, "Tensor"},
    {"LINALG", LINALG, "torch.linalg"},
    {"SPECIAL", SPECIAL, "torch.special"},
    {"FFT", FFT, "torch.fft"},
    {"INIT", INIT, "nn.init"},
    {"DISTRIBUTIONS", DISTRIBUTIONS, "torch.distributions"},
    {"TORCH_CUDA", TORCH_CUDA, "torch.cuda"},
    {"AUTOGRAD", AUTOGRAD, "torch.autograd"},
    {"TORCH_FUNC", TORCH_FUNC, "torch.func"},
    {"NN_UTILS", NN_UTILS, "nn.utils"},
    {"INTERNAL", INTERNAL, "private"},
    {"NN", NN, "nn"},
    {"MATH", MATH, "math"},
    {"PYTHON", PYTHON, "python"},
    {"LIST", LIST, "list"},
    {"MODULE", MODULE, "Module"},
    {"DICT", DICT, "dict"},
    {"OPTIMIZER", OPTIMIZER, "Optimizer"},
    {"INPLACE", INPLACE, NULL},
    {"INPLACE_ONLY", INPLACE_ONLY, NULL},
    {"FACTORY", FACTORY, NULL},
    {"LIKE", LIKE, NULL},
    {"POINTWISE", POINTWISE, NULL},
    {"CHANNELS_LAST", CHANNELS_LAST, NULL},
    {"OWN_ORDER", OWN_ORDER, NULL},
};

const Object *library_find(const Tracer *t, const char *space, const char *name) {
    char key[128];
    if (space) {
        size_t before = strlen(space), after = strnlen(name, sizeof key);
        if (before + after + 2 > sizeof key)
            return NULL;
        *stpcpy(key, space) = '.';
        memcpy(key + before + 1, name, after + 1);
    }
    const Entry *entry = table_get(&t->library->table, space ? key : name);
    return entry ? &entry->value : NULL;
}

void library_offer(const Tracer *t, const char *space, NearMiss *search) {
    VEC_EACH (entry, t->library->entries)
        if (!strcmp((*entry)->space, space))
            near_miss_offer(search, (*entry)->name);
}

static void define(Tracer *t, const char *space, const char *name, Object value) {
    Entry *entry = NEW(t->arena, Entry);
    *entry = (Entry){t->library->family, space, name, value};
    if (library_find(t, space, name))
        internal_error(t->ctx, "`%s.%s` is defined twice", space, name);
    table_set(&t->library->table, join_path(t, space, name), entry);
    VEC_PUSH(t->arena, t->library->entries, entry);
}

static Object new_function(Tracer *t, Overloads overloads) {
    Callable *callable = NEW(t->arena, Callable);
    callable->overloads = arena_copy(t->arena, &overloads, sizeof overloads);
    return (Object){.kind = OBJ_FUNCTION, .callable = callable};
}

static void add_overload(Tracer *t, Object function, const Definition *definition) {
    if (function.kind != OBJ_FUNCTION)
        internal_error(t->ctx, "`%s` is defined twice", definition->name);
    VEC_PUSH(t->arena, ((Overloads *)function.callable->overloads)->overloads, definition);
}

static void define_form(Tracer *t, int form, const char *name, const Definition *definition,
                        bool is_in_place) {
    const char *space = form_table[form].space;
    if (!library_find(t, space, name)) {
        bool is_bare = form_table[form].form &
                       (METHOD | PROPERTY | INTERNAL | PYTHON | LIST | MODULE | DICT | OPTIMIZER);
        Overloads overloads = {.name = is_bare ? name : join_path(t, space, name),
                               .is_in_place = is_in_place,
                               .is_method = form_table[form].form == METHOD,
                               .is_property = form_table[form].form == PROPERTY};
        define(t, space, name, new_function(t, overloads));
    }
    add_overload(t, *library_find(t, space, name), definition);
}

static void define_operation(Tracer *t, Strings names, Definition prototype) {
    VEC_EACH (name, names) {
        prototype.name = *name;
        const Definition *definition = arena_copy(t->arena, &prototype, sizeof prototype);
        for (int i = 0; i < COUNT_OF(form_table); i++) {
            Forms form = definition->forms & form_table[i].form;
            if (!form || !form_table[i].space)
                continue;
            if (!(definition->forms & INPLACE_ONLY))
                define_form(t, i, *name, definition, false);
            if (!(definition->forms & (INPLACE | INPLACE_ONLY)))
                continue;
            const char *in_place = arena_printf(t->arena, "%s_", *name);
            if (form == METHOD || is_real_name(form_table[i].space, in_place))
                define_form(t, i, in_place, definition, true);
        }
    }
}

static void load_rows(Tracer *t, const char *family, const Operation *rows) {
    t->library->family = family;
    for (const Operation *row = rows; row->signature; row++) {
        Strings names = {0};
        const Body *body = parse_signature(t->ctx, row->signature, &names);
        define_operation(t, names, (Definition){NULL, body, row->forms, row->run, row->data});
    }
}

static Forms decorator_forms(Tracer *t, const Node *node) {
    if (node->kind == NODE_BINARY)
        return decorator_forms(t, node->left) | decorator_forms(t, node->right);
    for (int i = 0; i < COUNT_OF(form_table) && node->kind == NODE_NAME; i++)
        if (!strcmp(node->name, form_table[i].name))
            return form_table[i].form;
    internal_error(t->ctx, "line %d of `%s` has no form here", node->span.line, t->library->family);
}

static void load_function(Tracer *t, const Declaration *function) {
    Definition definition = {.body = function->body, .forms = INTERNAL};
    Strings names = {0};
    VEC_PUSH(t->arena, names, function->name);
    for (int i = 0; function->decorator && i < function->decorator->items.count; i++) {
        const Node *item = function->decorator->items.items[i];
        if (i == 0)
            definition.forms = decorator_forms(t, item);
        else
            VEC_PUSH(t->arena, names, item->constant.string);
    }
    define_operation(t, names, definition);
}

Object new_method(Tracer *t, const char *name, const Body *body) {
    Definition definition = {.name = name, .body = body};
    Object method = new_function(t, (Overloads){.name = name});
    add_overload(t, method, arena_copy(t->arena, &definition, sizeof definition));
    return method;
}

static void load_class(Tracer *t, const Declaration *declaration) {
    Class *class = NEW(t->arena, Class);
    *class = (Class){.name = declaration->name, .members.arena = t->arena};
    if (declaration->base) {
        const Object *base = library_find(t, "private", declaration->base);
        if (!base || base->kind != OBJ_CLASS)
            internal_error(t->ctx, "the base of `%s` is not defined before it", class->name);
        class->base = base->class;
    }
    VEC_EACH (member, declaration->members) {
        Object value = member->kind == DECLARE_CONSTANT ? run_body(t, member->body, NULL)
                                                        : new_method(t, member->name, member->body);
        table_set(&class->members, member->name, arena_copy(t->arena, &value, sizeof value));
    }
    define(t, "private", class->name, (Object){.kind = OBJ_CLASS, .class = class});
    if (*class->name != '_')
        define(t, "nn", class->name, (Object){.kind = OBJ_CLASS, .class = class});
}

static void load_file(Tracer *t, const EmbeddedFile *file) {
    const char *stem = strchr(file->path, '/') + 1;
    t->library->family = arena_printf(t->arena, "%.*s%s", (int)strcspn(stem, "."), stem,
                                      *file->path == 'l' ? " layers" : "");
    Declarations declarations = parse_library(t->ctx, file->path, file->text);
    VEC_EACH (declaration, declarations) {
        VEC_PUSH(t->arena, t->library->bodies, declaration->body);
        VEC_EACH (member, declaration->members)
            VEC_PUSH(t->arena, t->library->bodies, member->body);
        if (declaration->kind == DECLARE_FUNCTION)
            load_function(t, declaration);
        else if (declaration->kind == DECLARE_CLASS)
            load_class(t, declaration);
        else
            define(t, "private", declaration->name, run_body(t, declaration->body, NULL));
    }
}

#define NAMESPACE(x) ((Object){.kind = OBJ_NAMESPACE, .string = (x)})

static void load_constants(Tracer *t) {
    const struct {
        const char *space, *name;
        Object value;
    } constants[] = {
        {"python", "torch", NAMESPACE("torch")},
        {"python", "F", NAMESPACE("F")},
        {"python", "nn", NAMESPACE("nn")},
        {"python", "math", NAMESPACE("math")},
        {"python", "Ellipsis", {.kind = OBJ_ELLIPSIS}},
        {"torch", "nn", NAMESPACE("nn")},
        {"torch", "linalg", NAMESPACE("torch.linalg")},
        {"torch", "special", NAMESPACE("torch.special")},
        {"torch", "fft", NAMESPACE("torch.fft")},
        {"torch", "distributions", NAMESPACE("torch.distributions")},
        {"torch", "autograd", NAMESPACE("torch.autograd")},
        {"torch", "func", NAMESPACE("torch.func")},
        {"torch", "utils", NAMESPACE("torch.utils")},
        {"torch.utils", "checkpoint", NAMESPACE("torch.utils.checkpoint")},
        {"nn", "utils", NAMESPACE("nn.utils")},
        {"nn", "init", NAMESPACE("nn.init")},
        {"torch", "cuda", NAMESPACE("torch.cuda")},
        {"nn", "functional", NAMESPACE("F")},
        {"torch", "float", DTYPE(DT_F32)},
        {"torch", "double", DTYPE(DT_F64)},
        {"torch", "int", DTYPE(DT_I32)},
        {"torch", "long", DTYPE(DT_I64)},
        {"torch", "cfloat", DTYPE(DT_C64)},
        {"torch", "cdouble", DTYPE(DT_C128)},
        {"torch", "newaxis", NONE},
        {"torch", "strided", STRING("torch.strided")},
        {"torch", "contiguous_format", STRING("torch.contiguous_format")},
        {"torch", "preserve_format", STRING("torch.preserve_format")},
        {"torch", "channels_last", STRING("torch.channels_last")},
        {"math", "tau", FLOAT(2 * M_PI)},
    };
    for (int i = 0; i < COUNT_OF(constants); i++)
        define(t, constants[i].space, constants[i].name, constants[i].value);
    for (ScalarType dtype = 0; dtype < SCALAR_TYPE_COUNT; dtype++)
        if (dtype != DT_BF16)
            define(t, "torch", scalar_type_name(dtype), DTYPE(dtype));
    for (int i = 0; i < 2; i++) {
        const char *space = i ? "torch" : "math";
        define(t, space, "pi", FLOAT(M_PI));
        define(t, space, "e", FLOAT(M_E));
        define(t, space, "inf", FLOAT(INFINITY));
        define(t, space, "nan", FLOAT(NAN));
    }
}

const Library *load_library(Context *ctx) {
    Tracer *t = new_tracer(ctx);
    t->library = NEW(t->arena, Library);
    *t->library = (Library){.table.arena = t->arena, .family = "constants"};
    load_constants(t);
    load_rows(t, "builtins", builtin_operations);
    load_rows(t, "builtins", dict_operations);
    load_rows(t, "builtins", iterator_operations);
    load_rows(t, "math", math_operations);
    load_rows(t, "modules", module_operations);
    load_rows(t, "tensors", tensor_operations);
    load_rows(t, "conversions", conversion_operations);
    load_rows(t, "gradients", gradient_operations);
    load_rows(t, "gradients", custom_gradient_operations);
    load_rows(t, "gradients", step_operations);
    load_rows(t, "gradients", checkpoint_operations);
    define(t, "torch.utils.checkpoint", "checkpoint", *library_find(t, "private", "checkpoint"));
    load_rows(t, "builtins", partial_list_operations);
#define FAMILY(name) load_rows(t, #name, name##_operations);
#include "frontend/ops/families.def"
#undef FAMILY
    for (const EmbeddedFile *file = library_files; file->path; file++)
        if (strstr(file->path, ".torch"))
            load_file(t, file);
    return t->library;
}

/* In pytorch_names.txt a line `[space]` is followed by lines of names, each between spaces. */
bool is_real_name(const char *space, const char *name) {
    const EmbeddedFile *file = library_files;
    while (strcmp(file->path, "pytorch_names.txt") != 0)
        file++;
    char pattern[128];
    snprintf(pattern, sizeof pattern, "[%s]", space);
    const char *section = strstr(file->text, pattern);
    if (!section || strlen(name) + 1 >= sizeof pattern)
        return false;
    size_t length = (size_t)snprintf(pattern, sizeof pattern, " %s", name);
    const char *end = strchrnul(section + 1, '[');
    for (const char *at = section; (at = strstr(at + 1, pattern)) && at < end;)
        if (at[length] == ' ' || at[length] == '\n')
            return true;
    return false;
}

static int compare_entries(const void *left, const void *right) {
    const Entry *a = *(const Entry *const *)left, *b = *(const Entry *const *)right;
    int order = strcmp(a->family, b->family);
    order = order ? order : strcmp(a->name, b->name);
    return order ? order : strcmp(b->space, a->space);
}

static bool is_listed(const Entry *entry) {
    return strcmp(entry->space, "private") != 0 &&
           (entry->value.kind != OBJ_FUNCTION ||
            !(entry->value.callable->overloads->overloads.items[0]->forms & REFUSED));
}

typedef struct {
    Context *ctx;
    Text *out;
} Listing;

static void list_entries(void *pointer) {
    const Listing *listing = pointer;
    Text *out = listing->out;
    const Library *library = load_library(listing->ctx);
    VEC_EACH (body, library->bodies)
        finish_body(*body); /* so that a mistake in any of them shows here */
    qsort(library->entries.items, (size_t)library->entries.count, sizeof(Entry *), compare_entries);
    const Entry *last = NULL;
    VEC_EACH (next, library->entries) {
        const Entry *entry = *next;
        if (!is_listed(entry))
            continue;
        if (!last || strcmp(last->family, entry->family) != 0)
            text_printf(out, "%s%s\n ", last ? "\n\n" : "", entry->family);
        else if (strcmp(last->name, entry->name) != 0)
            text_append(out, "\n ");
        if (!strcmp(entry->space, "python"))
            text_printf(out, " %s", entry->name);
        else
            text_printf(out, " %s.%s", entry->space, entry->name);
        last = entry;
    }
    text_append(out, "\n");
}

void list_operations(Text *out) {
    Context *ctx = context_create("the built-in operations");
    if (!context_protect(ctx, list_entries, &(Listing){ctx, out}))
        render_diagnostics(ctx, out, false);
    context_destroy(ctx);
}
