/*
 * Chooses where `--transfers insert` crosses between devices.
 *
 * A value is copied once to each other device that uses it, and its gradient once back from each.
 * So a value and its users form a net that costs the value's bytes when it is split, and the best
 * split between two devices is a minimum cut. More devices are improved a pair at a time.
 *
 *   rows = table(ids)      on the CPU, 3200 bytes
 *   pooled = rows.sum(1)   640 bytes
 *   y = head(pooled)       on a GPU
 *
 * The cheapest net to split is that of `pooled`, so the sum stays on the CPU.
 */
#include "passes/flow.h"
#include "passes/placement/min_cut.h"
#include "passes/placement/placement.h"

typedef struct {
    int64_t bytes;
    Ints members; /* ids */
} Net;

static bool is_pinned(const Placement *p, const Value *value) {
    return site_of(p, value)->root == value;
}

static void join_net(Arena *arena, Net *net, const Value *value, const Value *user) {
    net->bytes = type_bytes(value->type);
    if (net->members.count == 0)
        VEC_PUSH(arena, net->members, value->id);
    VEC_PUSH(arena, net->members, user->id);
}

/* Two for each id: the value's, then its gradient's. */
static Net *find_nets(const Placement *p, const bool *live) {
    const Function *function = p->function;
    Arena *arena = p->ctx->arena;
    const bool *active = find_active_values(function);
    Net *nets = NEW_ARRAY(arena, Net, 2 * function->id_limit);
    VEC_EACH (item, function->values) {
        const Value *user = *item;
        if (!live[user->id] || value_follows_operand(user) || user->op == OP_GRADIENT)
            continue;
        for (int i = 0; i < read_count(user); i++) {
            const Value *value = without_broadcast(user->args[i]);
            join_net(arena, &nets[2 * value->id], value, user);
            if (active[user->id] && active[value->id] && passes_gradient(user, i))
                join_net(arena, &nets[2 * value->id + 1], value, user);
        }
    }
    return nets;
}

/* By id: the node of each value that is on `near` (the source) or `far` (the sink), else -1. */
static int *add_value_nodes(const Placement *p, Network *network, Device near, Device far) {
    int *nodes = NEW_ARRAY(p->ctx->arena, int, p->function->id_limit);
    VEC_EACH (item, p->function->values) {
        const Value *value = *item;
        Device device = site_of(p, value)->device;
        if (device != near && device != far)
            nodes[value->id] = -1;
        else if (is_pinned(p, value))
            nodes[value->id] = device == near ? NODE_SOURCE : NODE_SINK;
        else if (value->op == OP_PLACE || value->op == OP_GRADIENT)
            nodes[value->id] = nodes[value->args[1]->id];
        else
            nodes[value->id] = network_add_node(network);
    }
    return nodes;
}

/* All flow between the members passes through one arc, so any split pays for it once. */
static void add_net(Network *network, const Net *net, const int *nodes) {
    if (net->members.count == 0)
        return;
    int entry = network_add_node(network), exit = network_add_node(network);
    network_add_arc(network, entry, exit, net->bytes);
    VEC_EACH (member, net->members) {
        if (nodes[*member] < 0)
            continue;
        network_add_arc(network, nodes[*member], entry, net->bytes);
        network_add_arc(network, exit, nodes[*member], net->bytes);
    }
}

/* Among equal cuts, `near` gets the most. Returns whether any value moved. */
static bool split_between(Placement *p, const Net *nets, Device near, Device far) {
    Arena scratch = {0};
    Network network = network_create(&scratch);
    const int *nodes = add_value_nodes(p, &network, near, far);
    int count = p->function->id_limit;
    for (int i = 0; i < 2 * count; i++)
        add_net(&network, &nets[i], nodes);
    const bool *is_far = network_cut(&network);
    bool any_moved = false;
    for (int id = 0; id < count; id++) {
        if (nodes[id] < 0)
            continue;
        Device device = is_far[nodes[id]] ? far : near;
        any_moved |= p->sites[id].device != device;
        p->sites[id].device = device;
    }
    arena_free(&scratch);
    return any_moved;
}

/* The home device first, as it wins ties. */
static int list_devices(const Placement *p, Device *devices) {
    bool is_used[DEVICE_END] = {false};
    for (int id = 0; id < p->function->id_limit; id++)
        is_used[p->sites[id].device] = true;
    Device home = p->function->program->home;
    int count = 0;
    if (is_used[home])
        devices[count++] = home;
    for (Device device = DEVICE_END - 1; device > DEVICE_NONE; device--)
        if (is_used[device] && device != home)
            devices[count++] = device;
    return count;
}

/* A value whose operands are all elsewhere has no cause: the cut alone put it there. */
static void renew_cause(Placement *p, const Value *value) {
    Site *site = site_of(p, value);
    site->cause = site->root = NULL;
    for (int i = value->arg_count - 1; i >= 0; i--) {
        const Site *theirs = site_of(p, value->args[i]);
        if (theirs->device == site->device && theirs->root) {
            site->cause = value->args[i];
            site->root = theirs->root;
        }
    }
}

void minimise_transfers(Placement *p) {
    enum { MOST_ROUNDS = 4 };
    const Net *nets = find_nets(p, find_live_values(p->function));
    Device devices[DEVICE_END];
    int count = list_devices(p, devices);
    bool any_moved = true;
    for (int round = 0; any_moved && round < (count > 2 ? MOST_ROUNDS : 1); round++) {
        any_moved = false;
        for (int i = 0; i < count; i++)
            for (int j = i + 1; j < count; j++)
                any_moved |= split_between(p, nets, devices[i], devices[j]);
    }
    VEC_EACH (value, p->function->values)
        if (site_of(p, *value)->device && !is_pinned(p, *value))
            renew_cause(p, *value);
}
