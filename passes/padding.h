#pragma once

#include "ir/graph.h"

/* The shape in which matmuls read a value, if they pad it. */
Shape padded_shape(const Value *base);
void pad_matmuls(Function *function);
