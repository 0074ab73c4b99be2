#pragma once

#include "ir/graph.h"

/* The shape in which matmuls read a cast to bf16. For any other value, its own. */
Shape padded_shape(const Value *cast);
void pad_matmuls(Function *function);
