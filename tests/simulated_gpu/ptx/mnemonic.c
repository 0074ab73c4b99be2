#include "tests/simulated_gpu/ptx/mnemonic.h"

#include <string.h>

Mnemonic split_mnemonic(const Decoder *decoder, Token token) {
    Mnemonic mnemonic = {0};
    const char *end = token.start + token.length;
    for (const char *at = token.start; at < end;) {
        const char *dot = memchr(at, '.', (size_t)(end - at));
        Token word = {at, (int)((dot ? dot : end) - at)};
        if (!word.length || token.length > MAX_NAME - 16 ||
            mnemonic.modifier_count + mnemonic.type_count == MAX_WORDS)
            unknown_ptx(decoder->statement);
        Type type = find_type(word.start, word.length);
        if (at == token.start)
            mnemonic.opcode = word;
        else if (type)
            mnemonic.types[mnemonic.type_count++] = type;
        else
            mnemonic.modifiers[mnemonic.modifier_count++] = word;
        at += word.length + 1;
    }
    return mnemonic;
}

static void drop_modifier(Mnemonic *mnemonic, int i) {
    for (mnemonic->modifier_count--; i < mnemonic->modifier_count; i++)
        mnemonic->modifiers[i] = mnemonic->modifiers[i + 1];
}

bool take_modifier(Mnemonic *mnemonic, const char *word) {
    for (int i = 0; i < mnemonic->modifier_count; i++)
        if (token_is(mnemonic->modifiers[i], word)) {
            drop_modifier(mnemonic, i);
            return true;
        }
    return false;
}

int take_first(Mnemonic *mnemonic, const char *const *words) {
    for (int i = 0; words[i]; i++)
        if (take_modifier(mnemonic, words[i]))
            return i;
    return -1;
}

Space take_space(Mnemonic *mnemonic) {
    for (int i = 0; i < mnemonic->modifier_count; i++) {
        Space space = find_space(mnemonic->modifiers[i]);
        if (space != SPACE_GENERIC) {
            drop_modifier(mnemonic, i);
            return space;
        }
    }
    return SPACE_GENERIC;
}

static void append(Name *name, const char *word, size_t length) {
    size_t used = strlen(name->text);
    if (used)
        name->text[used++] = '_';
    memcpy(name->text + used, word, length);
}

Name typed(const char *stem, Type first, Type second) {
    Name name = {0};
    append(&name, stem, strlen(stem));
    append(&name, type_name(first), strlen(type_name(first)));
    if (second)
        append(&name, type_name(second), strlen(type_name(second)));
    return name;
}

const Operation *require_operation(const Decoder *decoder, const char *name) {
    const Operation *operation = find_operation(name);
    if (!operation)
        unknown_ptx(decoder->statement);
    return operation;
}

const Operation *take_operation(const Decoder *decoder, Token stem, Mnemonic *mnemonic) {
    Name name = {0};
    append(&name, stem.start, (size_t)stem.length);
    for (int i = 0; i < mnemonic->modifier_count; i++)
        append(&name, mnemonic->modifiers[i].start, (size_t)mnemonic->modifiers[i].length);
    for (int i = 0; i < mnemonic->type_count; i++)
        append(&name, type_name(mnemonic->types[i]), strlen(type_name(mnemonic->types[i])));
    mnemonic->modifier_count = 0;
    return require_operation(decoder, name.text);
}

void require_modifiers(const Decoder *decoder, Mnemonic *mnemonic, const char *words) {
    for (Lexer lexer = lexer_at(words); lexer.length;) {
        Name word = {0};
        Token token = take(&lexer);
        append(&word, token.start, (size_t)token.length);
        if (!take_modifier(mnemonic, word.text))
            unknown_ptx(decoder->statement);
    }
}
