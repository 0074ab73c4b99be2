/* The value of a Dim at run time, in LLVM IR: for CPU kernels and for the drivers. */
#pragma once

#include <llvm-c/Core.h>

#include "ir/dim.h"
#include "ir/table.h"

typedef struct {
    LLVMBuilderRef builder;
    LLVMTypeRef word;
    LLVMValueRef sizes; /* the address of each symbol's value, by slot */
    Table known;        /* the values so far, all of which must dominate the builder's place */
} DimEmitter;

LLVMValueRef emit_dim(DimEmitter *emitter, Dim d);
