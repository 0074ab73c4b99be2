/* What the parts of the `devices` pass share: devices.c solves, and the others tell or repair. */
#pragma once

#include "ir/graph.h"

/* A traced value on one device. */
typedef struct Instance {
    Device device;
    const Value *user; /* the bound value that this clone or copy is for, if any */
    Value *value;
    struct Instance *next;
} Instance;

typedef struct Name {
    const Binding *binding;
    struct Name *next;
} Name;

/* What is known of one traced value. */
typedef struct {
    Device device;      /* DEVICE_NONE if it is free: then it is made wherever it is used */
    Device leaning;     /* where a free value goes that nothing constrains, if not to the home */
    const Value *cause; /* the operand that gave it its device */
    const Value *root;  /* the end of that chain: a pin, a pinned input, a load or a store */
    Instance *instances;
    Name *names; /* its own and its views', earliest first */
} Site;

typedef struct {
    Context *ctx;
    const Function *function;
    Site *sites; /* by id */
} Placement;

/* Two operands of `user` on different devices. */
typedef struct {
    const Placement *placement;
    const Value *user;
    const Value *moved, *kept; /* the edit copies `moved` to the device of `kept` */
    const Value *culprit;      /* the root that took one of them away from the other */
} Conflict;

typedef VEC(Conflict) Conflicts;

static inline Site *site_of(const Placement *placement, const Value *value) {
    return &placement->sites[value->id];
}

/* conflicts.c */
Conflict conflict_between(const Placement *placement, const Value *user, const Value *first,
                          const Value *second);
/* One diagnostic for each culprit. */
void report_conflicts(Context *ctx, Conflicts conflicts);
/* Leaves the chains of the first entry point that has conflicts in the program, for a picture. */
void mark_conflicts(Program *program, Conflicts conflicts);
void report_transfer(const Placement *placement, const Value *value, const Value *user, Device to);
/* For `explain`: why the value is on this instance's device. */
const char *placement_reason(const Placement *placement, const Value *value,
                             const Instance *instance);

/* transfers.c: moves bound values, pins aside, so that the copies between them are smallest. */
void minimise_transfers(Placement *placement);
