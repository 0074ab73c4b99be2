/* What the parts of the decoder share: names.c, mnemonic.c, instructions.c and decode.c. */
#pragma once

#include "tests/simulated_gpu/ptx/lexer.h"
#include "tests/simulated_gpu/ptx/module.h"
#include "tests/simulated_gpu/ptx/operations.h"

/* A variable, a register, or a family of registers such as %r<12>. */
typedef struct Symbol {
    Token name;
    int variable;    /* its index in the kernel, or -1 */
    uint64_t family; /* how many registers, or 0 */
    Type type;
    Operand *registers; /* each is placed when it is first used */
    struct Symbol *outer;
} Symbol;

typedef struct {
    Module *module;
    Arena *arena; /* for what only decoding needs */
    Kernel *kernel;
    Lexer lexer;
    const char *statement;
    Symbol *symbols;
    Table constants, shared_globals;
    Operand carry;
    VEC(Operand) temporaries;
    int temporaries_used, call_depth;
} Decoder;

typedef struct {
    Space space;
    Type type;
    Token name;
    uint32_t alignment, bytes;
    bool unsized;
} Declaration;

/* SPACE_GENERIC unless the word, without its dot, names a space. */
Space find_space(Token word);
Declaration read_declaration(Lexer *lexer);
void declare_registers(Decoder *decoder);
int declare_variable(Decoder *decoder, Declaration declaration);
void bind_variable(Decoder *decoder, Token name, int variable);
/* The index of the variable that is in scope under this name, or -1. */
int find_variable(const Decoder *decoder, Token name);

Operand new_register(Decoder *decoder, bool wide);
/* A register that is free again after the present instruction. */
Operand temporary(Decoder *decoder, bool wide);
Operand constant(Decoder *decoder, uint64_t bits, bool wide);
Operand parameter_constant(Decoder *decoder, uint32_t offset, uint32_t bytes);
/* A register, a number or a variable's address. `type` gives the width of the last two. */
Operand read_operand(Decoder *decoder, Type type);

void emit(Decoder *decoder, Step step);
/* Emits the operation of that name. Its sources follow `to`, and the unused are {0}. */
void compute(Decoder *decoder, const char *name, Operand to, const Operand from[3]);
#define COMPUTE(decoder, name, to, ...) compute(decoder, name, to, (Operand[3]){__VA_ARGS__})

/* Any instruction but those of control flow, from after its mnemonic, `token`, up to its semicolon.
 */
void decode_instruction(Decoder *decoder, Token token);
