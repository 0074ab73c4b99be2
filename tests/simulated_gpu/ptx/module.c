/* Finds the functions and variables of a module, and skips their bodies. */
#include "tests/simulated_gpu/ptx/module.h"

#include "tests/simulated_gpu/ptx/lexer.h"

#include <stdlib.h>
#include <string.h>

static void skip_braces(Lexer *lexer) {
    const char *at = lexer->start;
    int depth = 0;
    do {
        at += strcspn(at, "{}/");
        if (!*at)
            FAULT("the PTX ends too early");
        depth += (*at == '{') - (*at == '}');
        at = at[0] == '/' && at[1] == '/' ? strchrnul(at, '\n') : at + 1;
    } while (depth || at[-1] != '}');
    *lexer = lexer_at(at);
}

/* function := ["(" result ")"] NAME ... (";" | "{" ... "}") */
static void read_function(Module *module, Lexer *lexer, bool is_kernel) {
    const char *text = lexer->start;
    if (accept(lexer, "("))
        skip_past(lexer, ")");
    Token name = take(lexer);
    while (!token_is(*lexer, "{"))
        if (token_is(take(lexer), ";"))
            return;
    skip_braces(lexer);
    Function *function = NEW(&module->arena, Function);
    *function = (Function){.name = arena_string(&module->arena, name.start, (size_t)name.length),
                           .module = module,
                           .text = text,
                           .is_kernel = is_kernel};
    table_set(&module->functions, function->name, function);
}

static void read_global(Module *module, Lexer *lexer) {
    Global *global = NEW(&module->arena, Global);
    global->text = lexer->start;
    while (*lexer->start == '.' || at_number(lexer))
        take(lexer);
    *table_slot(&module->globals, lexer->start, (size_t)lexer->length) = global;
    *lexer = lexer_at(strchrnul(lexer->start, ';'));
    expect(lexer, ";");
}

static int read_version(Token token) {
    char *dot;
    long major = strtol(token.start, &dot, 10);
    return (int)(10 * major + strtol(dot + 1, NULL, 10));
}

void module_read(Module *module, const char *text) {
    module->functions = module->globals = (Table){.arena = &module->arena};
    for (Lexer lexer = lexer_at(text); lexer.length;)
        if (accept(&lexer, ".version"))
            module->version = read_version(take(&lexer));
        else if (accept(&lexer, ".target"))
            module->target = (int)strtol(take(&lexer).start + strlen("sm_"), NULL, 10);
        else if (accept(&lexer, ".address_size"))
            expect(&lexer, "64");
        else if (token_is(lexer, ".file"))
            skip_line(&lexer);
        else if (accept(&lexer, ".section"))
            skip_braces(&lexer);
        else if (accept(&lexer, ".entry"))
            read_function(module, &lexer, true);
        else if (accept(&lexer, ".func"))
            read_function(module, &lexer, false);
        else if (token_is(lexer, ".global") || token_is(lexer, ".const") ||
                 token_is(lexer, ".shared"))
            read_global(module, &lexer);
        else if (!accept(&lexer, ".visible") && !accept(&lexer, ".extern") &&
                 !accept(&lexer, ".weak"))
            unknown_ptx(lexer.start);
}

void module_free(Module *module) {
    VEC_EACH (memory, module->memories)
        memory_free(*memory);
    arena_free(&module->arena);
    free(module);
}
