/* Takes a mnemonic apart, and finds the operations that its words spell. */
#pragma once

#include "tests/simulated_gpu/ptx/decoder.h"

enum { MAX_WORDS = 12, MAX_NAME = 96 };

/* A mnemonic such as ld.global.v4.f32: its opcode, the modifiers not yet taken, and its types. */
typedef struct {
    Token opcode, modifiers[MAX_WORDS];
    int modifier_count, type_count;
    Type types[MAX_WORDS];
} Mnemonic;

typedef struct {
    char text[MAX_NAME];
} Name;

Mnemonic split_mnemonic(const Decoder *decoder, Token token);

/* Each removes the modifiers that it finds. */
bool take_modifier(Mnemonic *mnemonic, const char *word);
/* The index of the first of `words` that is there, or -1. */
int take_first(Mnemonic *mnemonic, const char *const *words);
#define TAKE_ONE_OF(mnemonic, ...) take_first(mnemonic, (const char *const[]){__VA_ARGS__, NULL})
Space take_space(Mnemonic *mnemonic);
/* `words` has spaces between them. */
void require_modifiers(const Decoder *decoder, Mnemonic *mnemonic, const char *words);
/* The operation that `stem`, all the modifiers that remain, and the types spell. */
const Operation *take_operation(const Decoder *decoder, Token stem, Mnemonic *mnemonic);

/* An operation's name, such as cvt_u64_u32. `second` may be TYPE_none. */
Name typed(const char *stem, Type first, Type second);
#define TYPED(stem, type) (typed(stem, type, TYPE_none).text)
const Operation *require_operation(const Decoder *decoder, const char *name);
