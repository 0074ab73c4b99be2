/* The minimum cut of a flow network, by push and relabel. */
#pragma once

#include "ir/arena.h"

enum { NODE_SOURCE, NODE_SINK };

typedef struct {
    int to, next; /* `next` leaves the same node, or is -1 */
    int64_t room;
} Arc;

typedef struct {
    Arena *arena;
    Ints first_arcs; /* by node */
    VEC(Arc) arcs;   /* in pairs: arc i ^ 1 is the way back */
} Network;

/* It has the source and the sink. */
Network network_create(Arena *arena);
int network_add_node(Network *network);
void network_add_arc(Network *network, int from, int to, int64_t capacity);

/* By node: whether it is on the sink's side, which is the smallest that a minimum cut allows. */
bool *network_cut(Network *network);
