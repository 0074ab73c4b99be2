/*
 * Holds the arithmetic, bounds and logic of Dims, and the composition of views, against plain
 * numbers at every value of two sizes and a condition. Usage: random_dims FIRST_SEED COUNT
 */
#include <stdio.h>
#include <stdlib.h>

#include "ir/context.h"

enum { SYMBOLS = 3, VALUES = 7, POINTS = VALUES * VALUES * 2, POOL = 24, ROUNDS = 40 };

/* A Dim, and what it must be at each point. */
typedef struct {
    Dim dim;
    int64_t at[POINTS];
} Known;

typedef struct {
    unsigned seed, state;
    int64_t lows[SYMBOLS];
    Known numbers[POOL], conditions[POOL];
    int composed;
} Test;

static int draw(Test *test, int count) {
    return rand_r(&test->state) % count;
}

static int64_t symbol_at(const Test *test, int slot, int point) {
    const int places[] = {point % VALUES, point / VALUES % VALUES, point / VALUES / VALUES};
    return test->lows[slot] + places[slot];
}

static int64_t value_at(const Test *test, Dim d, int point) {
    DimNode node = dim_node(d);
    if (node.op == DIM_CONSTANT || node.op == DIM_SYMBOL)
        return node.symbol ? symbol_at(test, node.symbol->slot, point) : d.bits;
    return dim_op_evaluate(node.op, value_at(test, node.a, point), value_at(test, node.b, point));
}

static void require(const Test *test, bool holds, const char *what, Dim d) {
    if (holds)
        return;
    Arena arena = {0};
    printf("seed %u: %s: %s\n", test->seed, what, dim_text(&arena, d));
    exit(1);
}

static Known checked(const Test *test, Known known, const char *what) {
    for (int i = 0; i < POINTS; i++) {
        require(test, value_at(test, known.dim, i) == known.at[i], what, known.dim);
        require(test, dim_min(known.dim) <= known.at[i] && known.at[i] <= dim_max(known.dim),
                "a bound is wrong", known.dim);
    }
    return known;
}

static Known applied(const Test *test, DimOp op, const Known *a, const Known *b) {
    Known result = {.dim = dim_apply(op, a->dim, b->dim)};
    for (int i = 0; i < POINTS; i++)
        result.at[i] = dim_op_evaluate(op, a->at[i], b->at[i]);
    return checked(test, result, "the arithmetic is wrong");
}

static Known as_it_is(const Test *test, Dim d) {
    Known known = {.dim = d};
    for (int i = 0; i < POINTS; i++)
        known.at[i] = value_at(test, d, i);
    return known;
}

static void add_number(Test *test) {
    const Known *a = &test->numbers[draw(test, POOL)], *b = &test->numbers[draw(test, POOL)];
    DimOp op = DIM_ADD + draw(test, DIM_MAX - DIM_ADD + 1);
    bool divides = op == DIM_DIV || op == DIM_MOD;
    if (divides && dim_min(b->dim) < 1)
        return;
    Known result = applied(test, op, a, b);
    if (dim_max(result.dim) < 200 && dim_min(result.dim) > -200)
        test->numbers[SYMBOLS + draw(test, POOL - SYMBOLS)] = result;
}

static void add_condition(Test *test) {
    const Known *a = &test->conditions[draw(test, POOL)], *b = &test->conditions[draw(test, POOL)];
    Known results[] = {{.dim = dim_and(a->dim, b->dim)},
                       {.dim = dim_or(a->dim, b->dim)},
                       {.dim = dim_not(a->dim)}};
    Dim given = dim_given(a->dim, b->dim);
    bool implies = dim_implies(a->dim, b->dim);
    for (int i = 0; i < POINTS; i++) {
        results[0].at[i] = a->at[i] && b->at[i];
        results[1].at[i] = a->at[i] || b->at[i];
        results[2].at[i] = !a->at[i];
        require(test, !implies || !a->at[i] || b->at[i], "it is not implied", b->dim);
        require(test, !b->at[i] || value_at(test, given, i) == a->at[i],
                "it differs where the other holds", given);
    }
    for (int i = 0; i < COUNT_OF(results); i++)
        checked(test, results[i], "the logic is wrong");
    test->conditions[draw(test, POOL)] = results[draw(test, COUNT_OF(results))];
}

static View rearranged(Test *test, View view) {
    int order[] = {0, 1, 2}, axis = draw(test, 3), other = draw(test, 3);
    order[axis] = other;
    order[other] = axis;
    view = view_permute(view, order);
    Dim size = view.shape.dims[axis], start = dim_smaller(draw(test, 3), size);
    int64_t step = 1 + draw(test, 2);
    if (draw(test, 4) == 0)
        return view_slice(view, axis, dim_sub(size, 1), size, -1);
    return view_slice(view, axis, start, dim_ceil_div(dim_sub(size, start), step), step);
}

static int64_t element_at(const Test *test, View view, int64_t number, int point) {
    int64_t place = value_at(test, view.offset, point);
    for (int axis = view.shape.rank - 1; axis >= 0; axis--) {
        int64_t size = value_at(test, view.shape.dims[axis], point);
        place += number % size * value_at(test, view.strides[axis], point);
        number /= size;
    }
    return place;
}

static void compose_views(Test *test) {
    Shape shape = SHAPE(test->numbers[0].dim, 1 + draw(test, 3), test->numbers[1].dim);
    View inner = rearranged(test, view_whole(shape)), composed;
    const Dim *dims = inner.shape.dims;
    Shape shapes[] = {inner.shape, SHAPE(dim_mul(dims[0], dims[1]), 1, dims[2]),
                      SHAPE(dims[2], dims[1], dims[0])};
    View outer = rearranged(test, view_whole(shapes[draw(test, COUNT_OF(shapes))]));
    if (!view_compose(inner, outer, &composed))
        return;
    test->composed++;
    for (int point = 0; point < VALUES * VALUES; point++)
        for (int64_t i = value_at(test, shape_count(outer.shape), point) - 1; i >= 0; i -= 3)
            require(test,
                    element_at(test, composed, i, point) ==
                        element_at(test, inner, element_at(test, outer, i, point), point),
                    "two views compose wrongly, at the offset", composed.offset);
}

static void run_test(Test *test) {
    static const char *const names[] = {"m", "n", "c"};
    Context *ctx = context_create("");
    for (int i = 0; i < POOL; i++) {
        Dim d = DIM(draw(test, 12) - 3);
        if (i < SYMBOLS) {
            int64_t low = test->lows[i] = i < 2 ? draw(test, 3) : 0,
                    high = low + (i < 2 ? VALUES - 1 : 1);
            d = dim_new_symbol(ctx, (Symbol){names[i], i, i == 2, low, high, .usual = high});
        }
        test->numbers[i].dim = d;
    }
    for (int i = 0; i < POOL; i++)
        test->numbers[i] = as_it_is(test, test->numbers[i].dim);
    for (int i = 0; i < ROUNDS; i++)
        add_number(test);
    for (int i = 0; i < POOL; i++)
        test->conditions[i] =
            i < 2 ? test->numbers[2]
                  : applied(test, DIM_LE, &test->numbers[draw(test, i % 2 ? POOL : 2)],
                            &test->numbers[draw(test, POOL)]);
    for (int i = 0; i < ROUNDS; i++)
        add_condition(test);
    for (int i = 0; i < ROUNDS / 8; i++)
        compose_views(test);
    context_destroy(ctx);
}

int main(int argc, char **argv) {
    if (argc != 3)
        return 2;
    static Test test;
    unsigned first = (unsigned)strtoul(argv[1], NULL, 10),
             count = (unsigned)strtoul(argv[2], NULL, 10);
    for (test.seed = first; test.seed < first + count; test.seed++) {
        test.state = test.seed;
        run_test(&test);
    }
    printf("%d views composed\n", test.composed);
    return 0;
}
