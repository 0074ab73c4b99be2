/*
 * Finds a GPU's small matmuls that the join pass can make one call of: those of one shape, with as
 * many matmuls before them. They take no epilogue, which would keep them apart.
 */
#include "passes/fuse/fuser.h"
#include "passes/join.h"

/* Two calls with epilogues are no more launches than a batch and a loop. */
enum { FEWEST_SIBLINGS = 3 };

static int *family_size(Fuser *f, Table *families, const Value *matmul, int depth) {
    Shape x = matmul->args[0]->type.shape, result = matmul->type.shape;
    int64_t terms =
        shape_count_hint(shape_remove(x, ALL_AXES(x.rank - matmul->attr.matmul.inner_rank)));
    if (!target_of(f->function, matmul)->joins_launches ||
        2 * (double)shape_count_hint(result) * (double)terms > MOST_BATCHED_FLOPS)
        return NULL;
    int64_t key[] = {depth, matmul->device,      matmul->type.dtype,
                     terms, shape_count(x).bits, shape_count(result).bits};
    void **slot = table_slot(families, key, sizeof key);
    return *slot = *slot ? *slot : NEW(f->arena, int);
}

void find_siblings(Fuser *f) {
    int count = f->function->values.count;
    int *depths = NEW_ARRAY(f->arena, int, count), **sizes = NEW_ARRAY(f->arena, int *, count);
    Table families = {.arena = f->arena};
    for (int id = 0; id < count; id++) {
        const Value *value = f->function->values.items[id];
        for (int i = 0; i < value->arg_count; i++)
            depths[id] = MAX(depths[id], depths[value->args[i]->id]);
        if (value->op == OP_MATMUL)
            sizes[id] = family_size(f, &families, value, ++depths[id]);
        if (sizes[id])
            ++*sizes[id];
    }
    for (int id = 0; id < count; id++)
        f->facts[id].has_siblings = sizes[id] && *sizes[id] >= FEWEST_SIBLINGS;
}
