/*
 * Flash attention: a forward operation and two for its gradients. None of them stores the scores,
 * so memory is linear in the length.
 */
#pragma once

#include "ir/type.h"

/* softmax(scale * q k' + mask), with dropout, times v. A query that sees no key gives zeros. */
typedef struct {
    double scale, dropout;
    bool is_causal;
    /* It stands for matmuls and a softmax. A query that sees no key then gives NaN, and a value
     * that is not finite reaches the queries before it, as it does behind any other mask. */
    bool is_spelled_out;
    /* If not 0, it replaces the score where the mask is false or this number, as `masked_fill`
     * does. */
    double fill;
} Attention;

/*
 * The operands, of which each operation takes those up to some point, and then its results. All
 * but the noise's key are [batch, heads, rows, columns].
 */
typedef enum {
    ATTENTION_QUERIES,
    ATTENTION_KEYS,   /* their heads divide the queries' */
    ATTENTION_VALUES, /* shaped as the keys */
    ATTENTION_MASK, /* bools that let a query see a key, or f32 to add; a scalar if there is none */
    ATTENTION_NOISE, /* the i64 key of dropout's random numbers */
    ATTENTION_OUTPUT_GRAD,
    ATTENTION_STATISTICS, /* forward's second result: each query's largest score, and 1 / its sum */
    /* The output. Where the gradients are not joined, that of the keys takes the second result of
     * the queries' instead: each query's output dotted with its gradient. */
    ATTENTION_EARLIER,
    ATTENTION_RESULT,
    ATTENTION_SECOND_RESULT, /* beside the keys' gradient, that of the values */
    ATTENTION_THIRD_RESULT,
    ATTENTION_ROLES
} AttentionRole;

enum {
    ATTENTION_FORWARD_OPERANDS = ATTENTION_NOISE + 1,
    ATTENTION_GRADIENT_OPERANDS = ATTENTION_EARLIER + 1,
    ATTENTION_FEW_QUERIES = 6, /* the CPU infers so many one at a time */
    ATTENTION_STRIP_ROWS = 16, /* numbers for each query are padded to a multiple of this */
};

typedef enum {
    ATTENTION_FORWARD,
    ATTENTION_QUERY_GRAD,
    ATTENTION_KEY_GRAD,
    ATTENTION_JOINED_GRADS, /* of the queries, keys and values; the first or the others may lack */
} AttentionPart;

/* A KERNEL_ATTENTION. Rows of the large operands and results are dense, and aligned as vectors. */
typedef struct {
    AttentionPart part;
    Attention attention;
    struct {
        int param; /* -1 if it is not used */
        View view;
    } roles[ATTENTION_ROLES];
} AttentionKernel;

static inline const char *attention_part_name(AttentionPart part) {
    static const char *const names[] = {"attend", "attend_query_grad", "attend_key_grad",
                                        "attend_grads"};
    return names[part];
}

/* The f32 that hold `count` numbers for each query. */
static inline Type attention_row_numbers(Shape queries, int count) {
    return (Type){DT_F32, SHAPE(queries.dims[0], queries.dims[1], count,
                                dim_round_up(queries.dims[2], ATTENTION_STRIP_ROWS))};
}
