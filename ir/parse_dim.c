/* Reads Dims as `dim_print` writes them, and the symbols in them. */
#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "ir/parser.h"

enum { MOST_DIM_DEPTH = 1000 };

static Dim parse_sum(Parser *p);

static Dim bounded(Parser *p, Dim d) {
    if (dim_min(d) < -MOST_ELEMENTS || dim_max(d) > MOST_ELEMENTS)
        syntax_error(p, "a smaller number");
    return d;
}

static Dim parse_call(Parser *p, const char *name) {
    DimOp op = DIM_DIV;
    while (strcmp(name, dim_op_name(op)) != 0)
        if (op++ == DIM_LE)
            syntax_error(p, "`div`, `mod`, `min`, `max` or `le`");
    if (++p->depth > MOST_DIM_DEPTH)
        syntax_error(p, "fewer brackets");
    Dim a = parse_sum(p);
    expect_mark(p, ',');
    Dim b = parse_sum(p);
    expect_mark(p, ')');
    p->depth--;
    return dim_apply(op, a, b);
}

/* factor := NUMBER | SYMBOL | NAME "(" sum "," sum ")" */
static Dim parse_factor(Parser *p) {
    peek(p);
    const char *start = p->next;
    while (isalnum((unsigned char)*p->next) || *p->next == '_' || *p->next & 0x80)
        p->next++;
    const char *word = arena_string(p->ctx->arena, start, (size_t)(p->next - start));
    if (isdigit((unsigned char)*word))
        return bounded(p, DIM(scalar_from_word(p, DT_I64, word).integer));
    if (accept_mark(p, '('))
        return parse_call(p, word);
    const Dim *symbol = table_get(&p->symbols, word);
    if (!symbol)
        syntax_error(p, "a number, or a size that is declared above");
    return *symbol;
}

static Dim parse_product(Parser *p) {
    Dim product = parse_factor(p);
    while (accept_mark(p, '*')) {
        Dim factor = parse_factor(p);
        if ((double)dim_max(dim_abs(product)) * (double)dim_max(dim_abs(factor)) >
            (double)MOST_ELEMENTS)
            syntax_error(p, "a smaller number");
        product = dim_mul(product, factor);
    }
    return product;
}

static Dim parse_sum(Parser *p) {
    Dim sum = {0};
    do {
        bool is_negative = accept_mark(p, '-');
        sum = bounded(p, dim_add(sum, dim_mul(parse_product(p), is_negative ? -1 : 1)));
    } while (accept_mark(p, '+') || peek(p) == '-');
    return sum;
}

Dim parse_dim(Parser *p, int64_t low) {
    Dim d = parse_sum(p);
    if (dim_max(d) < low)
        syntax_error(p, arena_printf(p->ctx->arena, "a number from %lld to %lld", (long long)low,
                                     (long long)MOST_ELEMENTS));
    return d;
}

Dim parse_condition(Parser *p) {
    Dim d = parse_sum(p);
    if (dim_min(d) != 0 || dim_max(d) != 1)
        syntax_error(p, "a condition that may hold or fail, such as `le(0,n-3)`");
    return d;
}

SizeRange range_from_word(Parser *p, const char *word) {
    char *end;
    int64_t numbers[3] = {strtoll(word, &end, 10)}, count = 1;
    while (count < 3 && strncmp(end, "..", 2) == 0)
        numbers[count++] = strtoll(end + 2, &end, 10);
    SizeRange range = {numbers[0], numbers[count - 1], numbers[count / 2]};
    if (*end || count == 2 || range.min > range.usual || range.usual > range.max ||
        (count > 1 && (range.min < -MOST_ELEMENTS || range.max > MOST_ELEMENTS)))
        syntax_error(p, "a number, or a range with its usual value, as in `1..8..512`");
    return range;
}

void declare_symbol(Parser *p, Symbol symbol) {
    Dim d = dim_new_symbol(p->ctx, symbol);
    table_set(&p->symbols, symbol.name, arena_copy(p->ctx->arena, &d, sizeof d));
}
