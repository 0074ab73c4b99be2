#include "passes/placement/min_cut.h"

Network network_create(Arena *arena) {
    Network network = {.arena = arena};
    network_add_node(&network);
    network_add_node(&network);
    return network;
}

int network_add_node(Network *network) {
    VEC_PUSH(network->arena, network->first_arcs, -1);
    return network->first_arcs.count - 1;
}

static void add_half(Network *network, int from, int to, int64_t room) {
    VEC_PUSH(network->arena, network->arcs, (Arc){to, network->first_arcs.items[from], room});
    network->first_arcs.items[from] = network->arcs.count - 1;
}

void network_add_arc(Network *network, int from, int to, int64_t capacity) {
    add_half(network, from, to, capacity);
    add_half(network, to, from, 0);
}

typedef struct {
    Arc *arcs;
    const int *first_arcs;
    int node_count;
    int64_t *excess;
    int *height;  /* at most the distance to the sink; `node_count` when there is no way */
    int *current; /* the first arc that may still lead down */
    int *queue;   /* a ring of the nodes that have excess */
    int head, waiting;
    int *frontier;
    int raises; /* since the heights were last exact */
} Preflow;

/* Exact heights keep flow that is stuck from climbing one step at a time. */
static void measure_heights(Preflow *f) {
    for (int node = 0; node < f->node_count; node++) {
        f->height[node] = f->node_count;
        f->current[node] = f->first_arcs[node];
    }
    f->height[NODE_SINK] = f->raises = 0;
    f->frontier[0] = NODE_SINK;
    for (int seen = 0, count = 1; seen < count; seen++) {
        int node = f->frontier[seen];
        for (int arc = f->first_arcs[node]; arc >= 0; arc = f->arcs[arc].next) {
            int other = f->arcs[arc].to;
            if (f->arcs[arc ^ 1].room && f->height[other] == f->node_count &&
                other != NODE_SOURCE) {
                f->height[other] = f->height[node] + 1;
                f->frontier[count++] = other;
            }
        }
    }
}

static void push(Preflow *f, int arc, int64_t amount) {
    int to = f->arcs[arc].to;
    if (amount > 0 && f->excess[to] == 0 && to != NODE_SOURCE && to != NODE_SINK)
        f->queue[(f->head + f->waiting++) % f->node_count] = to;
    f->arcs[arc].room -= amount;
    f->arcs[arc ^ 1].room += amount;
    f->excess[f->arcs[arc ^ 1].to] -= amount;
    f->excess[to] += amount;
}

static void raise_node(Preflow *f, int node) {
    f->height[node] = f->node_count;
    f->current[node] = f->first_arcs[node];
    for (int arc = f->first_arcs[node]; arc >= 0; arc = f->arcs[arc].next)
        if (f->arcs[arc].room)
            f->height[node] = MIN(f->height[node], f->height[f->arcs[arc].to] + 1);
    if (++f->raises > f->node_count)
        measure_heights(f);
}

static void discharge(Preflow *f, int node) {
    while (f->excess[node] > 0 && f->height[node] < f->node_count) {
        int arc = f->current[node];
        if (arc < 0)
            raise_node(f, node);
        else if (f->arcs[arc].room && f->height[node] > f->height[f->arcs[arc].to])
            push(f, arc, MIN(f->excess[node], f->arcs[arc].room));
        else
            f->current[node] = f->arcs[arc].next;
    }
}

bool *network_cut(Network *network) {
    Arena *arena = network->arena;
    int count = network->first_arcs.count;
    Preflow f = {
        .arcs = network->arcs.items,
        .first_arcs = network->first_arcs.items,
        .node_count = count,
        .excess = NEW_ARRAY(arena, int64_t, count),
        .height = NEW_ARRAY(arena, int, count),
        .current = NEW_ARRAY(arena, int, count),
        .queue = NEW_ARRAY(arena, int, count),
        .frontier = NEW_ARRAY(arena, int, count),
    };
    for (int arc = f.first_arcs[NODE_SOURCE]; arc >= 0; arc = f.arcs[arc].next)
        push(&f, arc, f.arcs[arc].room);
    measure_heights(&f);
    while (f.waiting > 0) {
        int node = f.queue[f.head];
        f.head = (f.head + 1) % count;
        f.waiting--;
        discharge(&f, node);
    }
    measure_heights(&f);
    bool *is_beyond = NEW_ARRAY(arena, bool, count);
    for (int node = 0; node < count; node++)
        is_beyond[node] = f.height[node] < count;
    return is_beyond;
}
