/* The structs of runtime/abi.h are filled in as C structs, and turned into LLVM constants a word at
 * a time. */
#pragma once

#include "codegen/module.h"

/* An array of ABI structs. Each pointer member that is not NULL has its target in `pointers`. */
typedef struct {
    Module *m;
    void *items;
    LLVMValueRef *pointers; /* for each word */
    size_t word_count;
} Record;

/* Over `items`, or over new zeros if that is NULL. */
Record record_create(Module *m, void *items, size_t bytes);

#define RECORD(m, T, count) record_create(m, NULL, sizeof(T) * (size_t)(count))
#define RECORD_OF(m, vec) record_create(m, (vec).items, sizeof *(vec).items *(size_t)(vec).count)

void point(Record *record, const void *member, LLVMValueRef target);
void point_to_string(Record *record, const char *const *member, const char *string);
void point_into_tensor(Record *record, const MlrtTensor *tensor);
void fill_source_line(Record *record, MlrtSourceLine *where, Span span);
void fill_dim(Record *record, MlrtDim *member, Dim d);
/* NULL if it is empty. */
LLVMValueRef record_finish(Record *record, const char *name);

LLVMValueRef number_table(Module *m, const char *name, const int64_t *numbers, int count);
LLVMValueRef string_table(Module *m, const char *name, const char *const *strings, int count);
