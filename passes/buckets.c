/*
 * Gathers the all-reduces of single gradients into a few flat buckets, in the order in which
 * backward finishes them. A bucket starts right after its last gradient, and is awaited where the
 * first is needed, so that sending overlaps the rest of backward.
 */
#include <stdlib.h>

#include "ir/rewrite.h"
#include "passes/passes.h"

/* A bucket takes a quarter of all gradients, within these bounds. */
enum { USUAL_BUCKETS = 4, LEAST_BUCKET_BYTES = 64 << 10, MOST_BUCKET_BYTES = 32 << 20 };
/* Elements that a gradient's start should be a multiple of, for the widest accesses. */
enum { BEST_ALIGNMENT = 16 };

typedef struct {
    Values members; /* their old all-reduces */
    int64_t bytes;
    Value *started, *awaited;
} Bucket;

typedef struct {
    Bucket *bucket;
    int64_t start; /* in elements */
} Seat;

typedef struct {
    Arena *arena;
    Seat *seats;      /* by the id of an old all-reduce */
    Bucket **closers; /* by id: the bucket whose last gradient comes just before that value */
} Gathering;

static int by_readiness(const void *a, const void *b) {
    return (*(Value *const *)a)->args[0]->id - (*(Value *const *)b)->args[0]->id;
}

static int64_t alignment_of(const Value *member) {
    int64_t count = shape_count_max(member->type.shape) | BEST_ALIGNMENT;
    return count & -count;
}

/* Those with the roundest sizes go first, which aligns each as its size allows with no padding. */
static int by_alignment(const void *a, const void *b) {
    int64_t order = alignment_of(*(Value *const *)b) - alignment_of(*(Value *const *)a);
    return order ? (int)order : by_readiness(a, b);
}

static void close_bucket(Gathering *g, Bucket *bucket) {
    g->closers[VEC_LAST(bucket->members)->args[0]->id + 1] = bucket;
    qsort(bucket->members.items, (size_t)bucket->members.count, sizeof(Value *), by_alignment);
    int64_t start = 0;
    VEC_EACH (member, bucket->members) {
        g->seats[(*member)->id] = (Seat){bucket, start};
        start += shape_count_max((*member)->type.shape);
    }
}

static void fill_buckets(Gathering *g, Values members) {
    int64_t total = 0;
    VEC_EACH (member, members)
        total += type_bytes((*member)->type);
    int64_t enough = MIN(MAX(total / USUAL_BUCKETS, LEAST_BUCKET_BYTES), MOST_BUCKET_BYTES);
    qsort(members.items, (size_t)members.count, sizeof(Value *), by_readiness);
    Bucket *open[DEVICE_END][DT_COUNT] = {0};
    VEC_EACH (member, members) {
        Bucket **bucket = &open[(*member)->device][(*member)->type.dtype];
        if (!*bucket)
            *bucket = NEW(g->arena, Bucket);
        VEC_PUSH(g->arena, (*bucket)->members, *member);
        (*bucket)->bytes += type_bytes((*member)->type);
        if ((*bucket)->bytes >= enough) {
            close_bucket(g, *bucket);
            *bucket = NULL;
        }
    }
    for (Device device = 0; device < DEVICE_END; device++)
        for (int dtype = 0; dtype < DT_COUNT; dtype++)
            if (open[device][dtype])
                close_bucket(g, open[device][dtype]);
}

static void start_bucket(Gathering *g, Function *function, Bucket *bucket) {
    Value **gradients = NEW_ARRAY(g->arena, Value *, bucket->members.count);
    for (int i = 0; i < bucket->members.count; i++)
        gradients[i] = bucket->members.items[i]->args[0];
    Builder b = builder_like(function, bucket->members.items[0]);
    bucket->started = ir_all_reduce(&b, bucket->members.count, gradients);
}

static Value *use_buckets(Builder *b, Value *value, void *state) {
    Gathering *g = state;
    if (g->closers[value->id])
        start_bucket(g, b->function, g->closers[value->id]);
    Seat seat = value->op == OP_AWAIT ? g->seats[value->args[0]->id] : (Seat){0};
    if (!seat.bucket)
        return value;
    if (!seat.bucket->awaited)
        seat.bucket->awaited = ir_unary(b, OP_AWAIT, seat.bucket->started);
    return ir_slice(b, seat.bucket->awaited, 0, DIM(seat.start), shape_count(value->type.shape));
}

/*
 * A round is the gradients of one `backward()`: those that are ready before the first is sent. A
 * later one may need the sums of an earlier one, so no bucket holds gradients of both.
 */
static void fill_rounds(Gathering *g, const Function *function) {
    Values round = {0};
    VEC_EACH (value, function->values) {
        if ((*value)->op != OP_ALL_REDUCE || (*value)->arg_count != 1)
            continue;
        if (round.count && (*value)->args[0]->id > round.items[0]->id) {
            fill_buckets(g, round);
            round = (Values){0};
        }
        VEC_PUSH(g->arena, round, *value);
    }
    if (round.count)
        fill_buckets(g, round);
}

static void gather_function(Function *function) {
    Arena arena = {0};
    Gathering g = {&arena, NEW_ARRAY(&arena, Seat, function->id_limit),
                   NEW_ARRAY(&arena, Bucket *, function->id_limit)};
    fill_rounds(&g, function);
    rewrite_function(function, use_buckets, &g);
    remove_dead_values(function);
    simplify_function(function);
    arena_free(&arena);
}

void gather_buckets(Program *program) {
    VEC_EACH (function, program->functions)
        if (program->is_distributed && (*function)->flags & ENTRY_ENDS_STEP)
            gather_function(*function);
}
