/* Decodes a kernel: statements, labels and branches, with every call inlined. */
#include "tests/simulated_gpu/ptx/decoder.h"
#include "tests/simulated_gpu/ptx/traffic.h"

enum { MAX_CALL_DEPTH = 16 };

typedef struct {
    int step;
    Token label;
} Jump;

/* The kernel, or one inlined call. */
typedef struct {
    Table labels;
    VEC(Jump) jumps;
    Ints returns;
} Body;

static void decode_body(Decoder *decoder);

void emit(Decoder *decoder, Step step) {
    step.text = decoder->statement;
    VEC_PUSH(&decoder->module->arena, decoder->kernel->steps, step);
}

/* Returns the step, whose target is still to be set. */
static int emit_jump(Decoder *decoder, const Operand *guard) {
    emit(decoder,
         guard ? (Step){.kind = STEP_BRANCH, .from = {*guard}} : (Step){.kind = STEP_JUMP});
    return decoder->kernel->steps.count - 1;
}

static void land_here(Decoder *decoder, int jump) {
    decoder->kernel->steps.items[jump].detail = decoder->kernel->steps.count;
}

/* arguments := ["(" [NAME ("," NAME)*] ")"] */
static void read_arguments(Decoder *decoder, Ints *variables) {
    Lexer *lexer = &decoder->lexer;
    if (!accept(lexer, "("))
        return;
    while (!accept(lexer, ")")) {
        VEC_PUSH(decoder->arena, *variables, find_variable(decoder, take(lexer)));
        accept(lexer, ",");
    }
}

/* The callee's parameters become other names for the caller's. */
static void bind_parameters(Decoder *decoder, Ints variables) {
    Lexer *lexer = &decoder->lexer;
    if (!accept(lexer, "("))
        return;
    VEC_EACH (variable, variables) {
        if (*variable < 0)
            unknown_ptx(decoder->statement);
        bind_variable(decoder, read_declaration(lexer).name, *variable);
        accept(lexer, ",");
    }
    expect(lexer, ")");
}

/* call := [arguments ","] NAME ["," arguments] */
static void decode_call(Decoder *decoder) {
    Ints results = {0}, arguments = {0};
    read_arguments(decoder, &results);
    accept(&decoder->lexer, ",");
    Token name = take(&decoder->lexer);
    accept(&decoder->lexer, ",");
    read_arguments(decoder, &arguments);
    const Function *callee = table_find(&decoder->module->functions, name.start, name.length);
    if (!callee || decoder->call_depth == MAX_CALL_DEPTH)
        FAULT("unknown PTX: `%.*s` is recursive, or not in the module", name.length, name.start);

    Lexer resume = decoder->lexer;
    Symbol *symbols = decoder->symbols;
    decoder->lexer = lexer_at(callee->text);
    decoder->symbols = NULL;
    decoder->call_depth++;
    bind_parameters(decoder, results);
    take(&decoder->lexer);
    bind_parameters(decoder, arguments);
    decode_body(decoder);
    decoder->call_depth--;
    decoder->symbols = symbols;
    decoder->lexer = resume;
}

/* instruction := ["@" predicate] MNEMONIC operands */
static void decode_guarded(Decoder *decoder, Body *body) {
    Lexer *lexer = &decoder->lexer;
    bool guarded = accept(lexer, "@");
    Operand guard = guarded ? read_operand(decoder, TYPE_pred) : (Operand){0};
    Token mnemonic = take(lexer);
    if (token_is(mnemonic, "bra") || token_is(mnemonic, "bra.uni")) {
        int step = emit_jump(decoder, guarded ? &guard : NULL);
        VEC_PUSH(decoder->arena, body->jumps, (Jump){step, take(lexer)});
        return;
    }
    int skip = -1;
    if (guarded) {
        Operand unguarded = temporary(decoder, false);
        COMPUTE(decoder, "not_pred", unguarded, guard);
        skip = emit_jump(decoder, &unguarded);
    }
    if (token_is(mnemonic, "ret"))
        VEC_PUSH(decoder->arena, body->returns, emit_jump(decoder, NULL));
    else if (token_is(mnemonic, "exit"))
        emit(decoder, (Step){.kind = STEP_EXIT});
    else if (token_is(mnemonic, "trap"))
        emit(decoder, (Step){.kind = STEP_TRAP});
    else if (token_is(mnemonic, "call") || token_is(mnemonic, "call.uni"))
        decode_call(decoder);
    else
        decode_instruction(decoder, mnemonic);
    if (guarded)
        land_here(decoder, skip);
}

static void decode_label(Decoder *decoder, Body *body) {
    Token label = take(&decoder->lexer);
    void **step = table_slot(&body->labels, label.start, (size_t)label.length);
    if (*step)
        FAULT("unknown PTX: the label `%.*s` is used twice", label.length, label.start);
    *step = arena_copy(decoder->arena, &decoder->kernel->steps.count, sizeof(int));
    expect(&decoder->lexer, ":");
}

static void decode_statement(Decoder *decoder, Body *body) {
    Lexer *lexer = &decoder->lexer;
    const char *statement = decoder->statement = lexer->start;
    decoder->temporaries_used = 0;
    if (accept(lexer, ".reg"))
        declare_registers(decoder);
    else if (token_is(*lexer, ".local") || token_is(*lexer, ".shared") ||
             token_is(*lexer, ".param"))
        declare_variable(decoder, read_declaration(lexer));
    else
        decode_guarded(decoder, body);
    if (!accept(lexer, ";"))
        unknown_ptx(statement);
}

/* scope := "{" (scope | LABEL ":" | statement ";")* "}" */
static void decode_scope(Decoder *decoder, Body *body) {
    Lexer *lexer = &decoder->lexer;
    Symbol *outer = decoder->symbols;
    expect(lexer, "{");
    while (!accept(lexer, "}"))
        if (token_is(*lexer, "{"))
            decode_scope(decoder, body);
        else if (token_is(*lexer, ".loc") || token_is(*lexer, ".pragma"))
            skip_line(lexer);
        else if (lexer->length && lexer->start[lexer->length] == ':')
            decode_label(decoder, body);
        else
            decode_statement(decoder, body);
    decoder->symbols = outer;
}

static void decode_body(Decoder *decoder) {
    Body body = {.labels = {.arena = decoder->arena}};
    decode_scope(decoder, &body);
    VEC_EACH (step, body.returns)
        land_here(decoder, *step);
    VEC_EACH (jump, body.jumps) {
        Step *step = &decoder->kernel->steps.items[jump->step];
        const int *target = table_find(&body.labels, jump->label.start, jump->label.length);
        if (!target)
            unknown_ptx(step->text);
        step->detail = *target;
    }
}

/* header := NAME "(" declarations ")" (".maxntid" NUMBERS | ".minnctapersm" NUMBER)* */
static void decode_header(Decoder *decoder) {
    Lexer *lexer = &decoder->lexer;
    Kernel *kernel = decoder->kernel;
    take(lexer);
    expect(lexer, "(");
    while (!accept(lexer, ")")) {
        int index = declare_variable(decoder, read_declaration(lexer));
        Variable *parameter = &kernel->variables.items[index];
        parameter->of_kernel = true;
        parameter->offset = kernel->parameter_bytes;
        kernel->parameter_bytes += parameter->bytes;
        VEC_PUSH(&decoder->module->arena, kernel->parameters, *parameter);
        accept(lexer, ",");
    }
    while (!token_is(*lexer, "{"))
        if (accept(lexer, ".maxntid")) {
            kernel->most_threads = (int)take_number(lexer);
            while (accept(lexer, ","))
                kernel->most_threads *= (int)take_number(lexer);
        } else if (accept(lexer, ".minnctapersm")) {
            take_number(lexer);
        } else {
            unknown_ptx(lexer->start);
        }
}

/* Lanes that have nothing left to do leave at once, so that the rest need no masking. */
static void exit_early(Kernel *kernel) {
    for (int i = kernel->steps.count - 1; i >= 0; i--) {
        Step *step = &kernel->steps.items[i];
        if (step->kind == STEP_JUMP && kernel->steps.items[step->detail].kind == STEP_EXIT)
            step->kind = STEP_EXIT;
    }
}

Kernel *decode_kernel(const Function *function) {
    Arena arena = {0};
    Kernel *kernel = NEW(&function->module->arena, Kernel);
    *kernel = (Kernel){.constant_bytes = GRID_VALUES * NARROW_BYTES, .most_threads = MAX_THREADS};
    Decoder decoder = {.module = function->module,
                       .arena = &arena,
                       .kernel = kernel,
                       .lexer = lexer_at(function->text),
                       .constants = {.arena = &arena},
                       .shared_globals = {.arena = &arena}};
    kernel->traffic = traffic_of(function->name);
    gpu.work = function->name;
    decoder.carry = new_register(&decoder, false);
    decode_header(&decoder);
    decode_body(&decoder);
    emit(&decoder, (Step){.kind = STEP_EXIT});
    exit_early(kernel);
    gpu.work = NULL;
    arena_free(&arena);
    return kernel;
}
