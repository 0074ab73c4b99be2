#pragma once

#include "ir/graph.h"

/* Makes every store of a step keep its global's old value, unless the batch was sound. */
void gate_stores(Function *step);
