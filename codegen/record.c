#include "codegen/record.h"

#include <string.h>

#include "codegen/dims.h"

enum { MAX_QUOTED_BYTES = 200 };

Record record_create(Module *m, void *items, size_t bytes) {
    return (Record){m, items ? items : arena_alloc(m->arena, bytes),
                    NEW_ARRAY(m->arena, LLVMValueRef, bytes / 8), bytes / 8};
}

void point(Record *record, const void *member, LLVMValueRef target) {
    size_t word = ((const char *)member - (char *)record->items) / 8;
    record->pointers[word] = target ? target : module_word(record->m, 0);
}

void point_to_string(Record *record, const char *const *member, const char *string) {
    point(record, member, string ? module_string(record->m, string) : NULL);
}

LLVMValueRef record_finish(Record *record, const char *name) {
    Module *m = record->m;
    if (!record->word_count)
        return NULL;
    LLVMValueRef *words = record->pointers;
    for (size_t i = 0; i < record->word_count; i++) {
        int64_t word;
        memcpy(&word, (char *)record->items + 8 * i, 8);
        if (!words[i])
            words[i] = module_word(m, word);
    }
    return module_constant(m, name,
                           LLVMConstStructInContext(m->llvm, words, record->word_count, false));
}

LLVMValueRef number_table(Module *m, const char *name, const int64_t *numbers, int count) {
    Record record = RECORD(m, int64_t, count);
    for (int i = 0; i < count; i++)
        ((int64_t *)record.items)[i] = numbers[i];
    return record_finish(&record, name);
}

LLVMValueRef string_table(Module *m, const char *name, const char *const *strings, int count) {
    Record record = RECORD(m, char *, count);
    for (int i = 0; i < count; i++)
        point_to_string(&record, (const char **)record.items + i, strings[i]);
    return record_finish(&record, name);
}

static bool starts_character(char byte) {
    return (byte & 0xC0) != 0x80;
}

/* The span's line without its indentation. Of a long one, the part that starts at the span. */
static const char *quoted_line(Module *m, Span span) {
    const char **whole = (const char **)table_slot(&m->lines, &span.line, sizeof span.line);
    if (!*whole)
        *whole = source_line(m->program->ctx, span.line);
    const char *line = *whole;
    if (strnlen(line, MAX_QUOTED_BYTES) < MAX_QUOTED_BYTES)
        return line + strspn(line, " \t");
    for (int column = 1; column < span.column && *line;)
        column += starts_character(*++line);
    size_t length = strnlen(line, MAX_QUOTED_BYTES);
    while (length && !starts_character(line[length]))
        length--;
    return arena_string(m->arena, line, length);
}

void fill_source_line(Record *record, MlrtSourceLine *where, Span span) {
    Module *m = record->m;
    const char **text = (const char **)table_slot(&m->quotes, &span, sizeof span);
    if (!*text)
        *text = quoted_line(m, span);
    where->line = span.line;
    where->column = span.column;
    point_to_string(record, &where->text, *text);
    const char *origin = python_line(m->program->ctx, span);
    point_to_string(record, &where->origin,
                    origin ? arena_printf(m->arena, " (from %s)", origin) : "");
}

/* The builder is left where it was, which may be within a driver. */
static LLVMValueRef dim_function(Module *m, Dim d) {
    void **function = table_slot(&m->dims, &d, sizeof d);
    if (*function)
        return *function;
    LLVMBasicBlockRef block = LLVMGetInsertBlock(m->builder);
    *function = module_define(m, "dim", "wp");
    DimEmitter emitter = {m->builder, m->word, LLVMGetParam(*function, 0), {.arena = m->arena}};
    LLVMBuildRet(m->builder, emit_dim(&emitter, d));
    if (block)
        LLVMPositionBuilderAtEnd(m->builder, block);
    return *function;
}

void fill_dim(Record *record, MlrtDim *member, Dim d) {
    const Symbol *last = dim_last_symbol(d);
    *member = (MlrtDim){dim_max(d), NULL, last ? last->slot : -1};
    if (last)
        point(record, &member->at, dim_function(record->m, d));
}
