/* The sizes that a library's handle is set to, and the shapes of its inputs and outputs at them. */
#pragma once

#include "runtime/shapes.h"

typedef struct {
    const MlrtModel *model;
    MlrtError *error;
    MlrtSizes sizes;
    /* For each entry point: whether its last call succeeded, and then that call's sizes by slot. */
    bool *has_run;
    int64_t *last_sizes;
    MlrtArray *given; /* room for the inputs of any entry point */
} MlrtPorts;

/* Its sizes are the usual ones, and it fails to the arena's error. */
bool mlrt_create_ports(MlrtPorts *ports, const MlrtModel *model, MlrtArena *arena);

/* The variant of `entry` for the present sizes. Training takes the declared one of a listed size.
 */
const MlrtEntry *mlrt_present_variant(const MlrtPorts *ports, const MlrtEntry *entry);
/* After a call, with its sizes by slot, or with NULL if it failed. */
void mlrt_remember_sizes(MlrtPorts *ports, const MlrtEntry *entry, const int64_t *sizes);

/* As the library's `shape`, `set_shapes` and `output_shapes`. */
bool mlrt_port_shape(const MlrtPorts *ports, const char *name, int64_t *dims);
bool mlrt_set_input_shapes(MlrtPorts *ports, const char *function, const int64_t *shapes);
bool mlrt_get_output_shapes(const MlrtPorts *ports, const char *function, int64_t *shapes);
