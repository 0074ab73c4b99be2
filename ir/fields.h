/* The `key=value` fields of the text IR, declared once for the printer and the parser. */
#pragma once

#include "ir/graph.h"

typedef enum {
    FIELD_BOOL,
    FIELD_INT,
    FIELD_I64,
    FIELD_DIM,
    FIELD_HEX,
    FIELD_DOUBLE,
    FIELD_STRING,
    FIELD_STRINGS,
    FIELD_SPAN,
    FIELD_AXES,
    FIELD_PER_AXIS,        /* a Dim for each axis of a view */
    FIELD_PER_WINDOW_AXIS, /* an int64 for each axis of a window */
    /* The rest are enumerations, written as words. */
    FIELD_DEVICE,
    FIELD_STAGE,
    FIELD_FOLD,
    FIELD_CONTROL,
    FIELD_GLOBAL_KIND,
    FIELD_OPTIMIZER,
    FIELD_SAYS,
    FIELD_MERGE,
} FieldKind;

/* A list of them ends with a NULL key. */
typedef struct {
    const char *key;
    FieldKind kind;
    size_t offset, bytes;
    bool is_optional; /* then it is left out while it is zero */
} Field;

extern const Field program_fields[], function_fields[], global_fields[], port_fields[],
    group_fields[], binding_fields[];

/* Those of `Attributes`. Ports, globals and numbers are not fields: they follow the op's name. */
const Field *attribute_fields(AttributeForm form);

/* The word for a value of an enumeration, or NULL past its last. */
const char *field_word(FieldKind kind, int value);
