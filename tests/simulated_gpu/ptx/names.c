/* Declarations, scopes and operands. */
#include "tests/simulated_gpu/ptx/decoder.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

Space find_space(Token word) {
    if (token_is(word, "global") || token_is(word, "const"))
        return SPACE_GLOBAL;
    if (token_is(word, "shared") || token_is(word, "shared::cta"))
        return SPACE_SHARED;
    if (token_is(word, "local"))
        return SPACE_LOCAL;
    return token_is(word, "param") ? SPACE_PARAM : SPACE_GENERIC;
}

static Token take_without_dot(Lexer *lexer) {
    Token word = take(lexer);
    return (Token){word.start + 1, word.length - 1};
}

static Type read_type(Lexer *lexer) {
    Token word = take_without_dot(lexer);
    Type type = find_type(word.start, word.length);
    if (!type)
        unknown_ptx(word.start - 1);
    return type;
}

/* declaration := SPACE [".align" NUMBER] TYPE [".ptr" ...] NAME ["[" [NUMBER] "]"] */
Declaration read_declaration(Lexer *lexer) {
    Declaration declaration = {.space = find_space(take_without_dot(lexer))};
    if (accept(lexer, ".align"))
        declaration.alignment = (uint32_t)take_number(lexer);
    declaration.type = read_type(lexer);
    declaration.bytes = type_bytes(declaration.type);
    declaration.alignment = MAX(declaration.alignment, declaration.bytes);
    if (accept(lexer, ".ptr"))
        while (*lexer->start == '.' || at_number(lexer))
            take(lexer);
    declaration.name = take(lexer);
    if (accept(lexer, "[")) {
        declaration.unsized = !at_number(lexer);
        declaration.bytes *= declaration.unsized ? 0 : (uint32_t)take_number(lexer);
        expect(lexer, "]");
    }
    return declaration;
}

static Symbol *declare(Decoder *decoder, Token name, int variable) {
    Symbol *symbol = NEW(decoder->arena, Symbol);
    *symbol = (Symbol){.name = name, .variable = variable, .outer = decoder->symbols};
    return decoder->symbols = symbol;
}

/* registers := TYPE NAME ["<" NUMBER ">"] ("," NAME ...)* */
void declare_registers(Decoder *decoder) {
    Lexer *lexer = &decoder->lexer;
    Type type = read_type(lexer);
    do {
        Symbol *symbol = declare(decoder, take(lexer), -1);
        if (accept(lexer, "<")) {
            symbol->family = take_number(lexer);
            expect(lexer, ">");
        }
        symbol->type = type;
        symbol->registers = NEW_ARRAY(decoder->arena, Operand, MAX(symbol->family, 1));
    } while (accept(lexer, ","));
}

static int add_variable(Decoder *decoder, Declaration declaration) {
    Kernel *kernel = decoder->kernel;
    Arena *arena = &decoder->module->arena;
    int index = kernel->variables.count;
    uint32_t half_slot = 1 << (SLOT_BITS - 1);
    if (index >= 1 << (31 - SLOT_BITS) || declaration.bytes >= half_slot / 2)
        FAULT("a kernel has more variables, or larger ones, than are simulated");
    Variable variable = {
        .name = arena_string(arena, declaration.name.start, (size_t)declaration.name.length),
        .space = declaration.space,
        .address = ((uint32_t)index << SLOT_BITS) + half_slot + declaration.alignment,
        .bytes = declaration.bytes,
        .dynamic = declaration.unsized};
    VEC_PUSH(arena, kernel->variables, variable);
    if (declaration.space == SPACE_SHARED)
        kernel->shared_bytes += declaration.bytes;
    return index;
}

int declare_variable(Decoder *decoder, Declaration declaration) {
    return declare(decoder, declaration.name, add_variable(decoder, declaration))->variable;
}

void bind_variable(Decoder *decoder, Token name, int variable) {
    declare(decoder, name, variable);
}

static Symbol *find_symbol(const Decoder *decoder, Token name, uint64_t *member) {
    int stem = name.length;
    while (stem > 0 && isdigit((unsigned char)name.start[stem - 1]))
        stem--;
    uint64_t number = stem < name.length ? strtoull(name.start + stem, NULL, 10) : UINT64_MAX;
    for (Symbol *symbol = decoder->symbols; symbol; symbol = symbol->outer) {
        int length = symbol->family ? stem : name.length;
        *member = symbol->family ? number : 0;
        if (symbol->name.length == length && *member < MAX(symbol->family, 1) &&
            !memcmp(symbol->name.start, name.start, (size_t)length))
            return symbol;
    }
    return NULL;
}

int find_variable(const Decoder *decoder, Token name) {
    uint64_t member;
    const Symbol *symbol = find_symbol(decoder, name, &member);
    return symbol ? symbol->variable : -1;
}

static Operand place(uint32_t *used_bytes, Bank bank, bool wide) {
    Operand operand = {*used_bytes, (uint8_t)bank, .wide = wide};
    *used_bytes += wide ? WIDE_BYTES : NARROW_BYTES;
    return operand;
}

Operand new_register(Decoder *decoder, bool wide) {
    return place(&decoder->kernel->register_bytes, BANK_REGISTERS, wide);
}

Operand temporary(Decoder *decoder, bool wide) {
    if (decoder->temporaries_used == decoder->temporaries.count)
        VEC_PUSH(decoder->arena, decoder->temporaries, new_register(decoder, true));
    Operand operand = decoder->temporaries.items[decoder->temporaries_used++];
    operand.wide = wide;
    return operand;
}

static Operand add_constant(Decoder *decoder, uint64_t bits, bool wide, uint32_t parameter_bytes) {
    Kernel *kernel = decoder->kernel;
    uint64_t key[] = {bits, wide, parameter_bytes};
    Operand **known = (Operand **)table_slot(&decoder->constants, key, sizeof key);
    if (!*known) {
        Operand operand = place(&kernel->constant_bytes, BANK_CONSTANTS, wide);
        VEC_PUSH(&decoder->module->arena, kernel->constants,
                 (Constant){operand, bits, parameter_bytes});
        *known = arena_copy(decoder->arena, &operand, sizeof operand);
    }
    return **known;
}

Operand constant(Decoder *decoder, uint64_t bits, bool wide) {
    return add_constant(decoder, bits, wide, 0);
}

Operand parameter_constant(Decoder *decoder, uint32_t offset, uint32_t bytes) {
    return add_constant(decoder, offset, bytes == 8, bytes);
}

/* global := declaration ["=" (NUMBER | "{" NUMBER ("," NUMBER)* "}")] */
static Memory *load_global(Module *module, Lexer *lexer, Declaration declaration) {
    Memory *memory = device_memory_new(module->device, declaration.bytes);
    memory->name = arena_string(&module->arena, declaration.name.start, declaration.name.length);
    memory->of_module = true;
    shadow_assume_written(&memory->shadow, memory->bytes);
    VEC_PUSH(&module->arena, module->memories, memory);
    if (!accept(lexer, "="))
        return memory;
    accept(lexer, "{");
    size_t offset = 0, size = type_bytes(declaration.type);
    do {
        uint64_t bits = take_number(lexer);
        memcpy(memory->data + offset, &bits, size);
        offset += size;
    } while (offset < memory->bytes && accept(lexer, ","));
    return memory;
}

static uint64_t address_of_global(Decoder *decoder, Token name) {
    Global *global = table_find(&decoder->module->globals, name.start, (size_t)name.length);
    if (!global)
        unknown_ptx(decoder->statement);
    Lexer lexer = lexer_at(global->text);
    Declaration declaration = read_declaration(&lexer);
    if (declaration.space == SPACE_GLOBAL) {
        if (!global->memory)
            global->memory = load_global(decoder->module, &lexer, declaration);
        return global->memory->address;
    }
    /* All dynamic shared memory is one variable. */
    size_t key_bytes = declaration.unsized ? 1 : (size_t)name.length;
    int **index = (int **)table_slot(&decoder->shared_globals,
                                     declaration.unsized ? "[" : name.start, key_bytes);
    if (!*index) {
        *index = NEW(decoder->arena, int);
        **index = add_variable(decoder, declaration);
    }
    return decoder->kernel->variables.items[**index].address;
}

static bool find_special(Token name, Operand *operand) {
    static const struct {
        const char *stem;
        Bank bank;
        uint32_t first;
    } triples[] = {{"%tid.", BANK_THREAD, THREAD_INDEX},
                   {"%ntid.", BANK_CONSTANTS, BLOCK_SIZE},
                   {"%ctaid.", BANK_CONSTANTS, BLOCK_INDEX},
                   {"%nctaid.", BANK_CONSTANTS, GRID_SIZE}};
    uint32_t axis = (uint32_t)(name.start[name.length - 1] - 'x');
    for (int i = 0; axis < 3 && i < COUNT_OF(triples); i++)
        if (token_is((Token){name.start, name.length - 1}, triples[i].stem)) {
            *operand = (Operand){(triples[i].first + axis) * NARROW_BYTES, .bank = triples[i].bank};
            return true;
        }
    *operand = (Operand){LANE_INDEX * NARROW_BYTES, .bank = BANK_THREAD};
    return token_is(name, "%laneid");
}

Operand read_operand(Decoder *decoder, Type type) {
    bool wide = type_bytes(type) == 8;
    if (at_number(&decoder->lexer)) {
        if (type == TYPE_f32 && tolower(decoder->lexer.start[1]) != 'f')
            unknown_ptx(decoder->statement);
        uint64_t bits = take_number(&decoder->lexer);
        return constant(decoder, type == TYPE_pred ? bits != 0 : bits, wide);
    }
    if (accept(&decoder->lexer, "_"))
        return temporary(decoder, wide);
    if (accept(&decoder->lexer, "!")) {
        Operand negated = temporary(decoder, false);
        COMPUTE(decoder, "not_pred", negated, read_operand(decoder, TYPE_pred));
        return negated;
    }
    Token name = take(&decoder->lexer);
    uint64_t member;
    Symbol *symbol = find_symbol(decoder, name, &member);
    Operand special;
    if (!symbol && find_special(name, &special))
        return special;
    if (!symbol)
        return constant(decoder, address_of_global(decoder, name), wide);
    if (symbol->variable >= 0)
        return constant(decoder, decoder->kernel->variables.items[symbol->variable].address, wide);
    if (symbol->registers[member].bank != BANK_REGISTERS)
        symbol->registers[member] = new_register(decoder, type_bytes(symbol->type) == 8);
    symbol->registers[member].is_predicate = symbol->type == TYPE_pred;
    return symbol->registers[member];
}
