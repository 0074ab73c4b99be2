/* What the parts of a sort kernel share. It works on pairs of an i64 key and a position. */
#pragma once

#include "codegen/cpu/vector.h"

enum { PAIR_BYTES = 16, FEW_PAIRS = 12 };

/* What a row's loops carry: its pairs, as much room again, and the place of the least of them. */
enum { PAIRS, SPARE, COUNT, FIRST_PLACE, ROW_VALUES };

/* sort_keys.c */

/* Integers that order as `lanes` keys of the row do, from `index` on. */
Ssa load_ordered_keys(Emitter *e, const Kernel *kernel, Ssa keys, Ssa index, int lanes);
/* One of those as an i64. */
Ssa widened_key(Emitter *e, Ssa key);
Ssa pair_at(Emitter *e, Ssa pairs, Ssa index);
Ssa key_at(Emitter *e, Ssa pairs, Ssa index);
void copy_pair(Emitter *e, Ssa to, Ssa from);
void swap_buffers(Ssa *row);

/* selection.c */

/* Makes pairs of a row's keys: at least those whose places are read, with no gap between them. */
void emit_wanted_pairs(Emitter *e, const Kernel *kernel, Ssa keys, Ssa *row);
