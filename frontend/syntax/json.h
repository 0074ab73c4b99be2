/* JSON values that know where they stand in the source. */
#pragma once

#include "ir/context.h"

typedef enum {
    JSON_NULL,
    JSON_BOOL,
    JSON_INT,
    JSON_FLOAT,
    JSON_STRING,
    JSON_ARRAY,
    JSON_OBJECT,
} JsonKind;

typedef struct Json {
    JsonKind kind;
    Span span; /* an array's or an object's is its opening bracket */
    Span key_span;
    const char *key; /* NULL unless it is a member of an object */
    union {
        int64_t integer; /* JSON_BOOL too */
        double real;
        struct {
            const char *string;
            const char *spelling; /* in the source, after the opening quote; or NULL */
        };
    };
    VEC(const struct Json *) items; /* an object's are sorted by key */
} Json;

/* Parses `ctx->source`, which may have comments and trailing commas. */
const Json *json_parse(Context *ctx);

/* NULL when `object` is NULL or has no such member. */
const Json *json_get(const Json *object, const char *key);
/* A member's key with its value, as far as they share a line; the span of any other value. */
Span json_span(const Json *json);
/* "a string", "an array". */
const char *json_kind_name(JsonKind kind);
