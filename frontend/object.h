/* The values of the description language. Their kinds, and most numbers, are known while compiling.
 */
#pragma once

#include "ir/graph.h"

typedef struct Tracer Tracer;
typedef struct Tensor Tensor;
typedef struct Object Object;

/* A torch dtype: any DType, or a complex one. */
typedef int ScalarType;
enum { DT_UNSET = -1, DT_C64 = DT_COUNT, DT_C128, SCALAR_TYPE_COUNT };

typedef enum {
    OBJ_NONE,
    OBJ_BOOL,
    OBJ_INT,
    OBJ_FLOAT,
    OBJ_COMPLEX,
    OBJ_STRING,
    OBJ_TUPLE,
    OBJ_LIST,
    OBJ_DICT,
    OBJ_RANGE,
    OBJ_ITERATOR,
    OBJ_SLICE, /* a sequence of start, stop and step */
    OBJ_ELLIPSIS,
    OBJ_DTYPE,
    OBJ_DEVICE,
    OBJ_TENSOR,
    OBJ_OPTIONAL, /* a gradient that is None unless a run-time condition holds */
    OBJ_MODULE,
    OBJ_OPTIMIZER,
    OBJ_CLASS, /* a built-in layer, as `nn.Softmax` */
    OBJ_NAMESPACE,
    OBJ_FUNCTION,
    OBJ_SIZE,           /* an int or a bool that varies, and that the host knows: a Dim */
    OBJ_RUNTIME_NUMBER, /* any other number that varies, as a learning rate does: an f64 scalar */
} ObjectKind;

typedef struct {
    Object *items;
    int count, capacity;
    const char *fields;    /* of a named tuple: "values indices" */
    bool is_size;          /* a `torch.Size` */
    const Function *owner; /* the entry point that made it, and alone may change it */
    Guard guard;           /* under which it was made */
    bool is_merged; /* a run-time condition chose between it and another, or made it of two */
    /* Once an item is appended under a stricter guard: when each is there, and when all are. */
    VEC(Guard) item_guards;
    Dim whole;
} Sequence;

/* What is known of a run-time number. */
typedef struct {
    const Function *function; /* that its value is in */
    bool is_whole, is_bool;   /* Python has an int, and that is a bool */
    Dim numerator;
    int64_t denominator; /* of its exact value; 0 if that is not known */
} NumberFacts;

struct Object {
    ObjectKind kind;
    union {
        int64_t integer; /* OBJ_BOOL too */
        struct {
            double real, imag;
        };
        const char *string; /* OBJ_NAMESPACE too */
        Sequence *sequence;
        struct Dict *dict;
        const struct Range *range;
        struct Iterator *iterator;
        ScalarType dtype;
        struct {
            Device device;
            Tensor *beside; /* for `x.device`: x, and `device` is DEVICE_NONE */
        };
        Tensor *tensor;
        struct {
            Tensor *optional;
            Dim is_there;
        };
        struct Module *module;
        struct Optimizer *optimizer;
        const struct Class *class;
        const struct Callable *callable;
        struct Join *join; /* of a Variable that is JOINED, and has no kind yet */
        struct {
            Dim dim;
            bool is_bool;
        };
        struct {
            Value *runtime_number;
            const NumberFacts *about; /* or NULL */
        };
    };
};

typedef VEC(Object) Objects;

#define NONE ((Object){.kind = OBJ_NONE})
#define BOOL(x) ((Object){.kind = OBJ_BOOL, .integer = (bool)(x)})
#define INT(x) ((Object){.kind = OBJ_INT, .integer = (x)})
#define FLOAT(x) ((Object){.kind = OBJ_FLOAT, .real = (x)})
#define COMPLEX(x, y) ((Object){.kind = OBJ_COMPLEX, .real = (x), .imag = (y)})
#define STRING(x) ((Object){.kind = OBJ_STRING, .string = (x)})
#define DTYPE(x) ((Object){.kind = OBJ_DTYPE, .dtype = (x)})
#define TENSOR(x) ((Object){.kind = OBJ_TENSOR, .tensor = (x)})

/* Spells a count and an array as two arguments: `new_tuple(t, OBJECTS(values, indices))`. */
#define OBJECTS(...) COUNT_OF(((Object[]){__VA_ARGS__})), ((Object[]){__VA_ARGS__})

/* The items are copied. With NULL they are all None, to be set through `sequence->items`. */
Object new_tuple(Tracer *t, int64_t count, const Object *items);
Object new_list(Tracer *t, int64_t count, const Object *items);
Object new_named_tuple(Tracer *t, const char *fields, int count, const Object *items);
Object new_size(Tracer *t, Shape shape);
void sequence_append(Tracer *t, Sequence *sequence, Object item);

static inline bool is_none(Object x) {
    return x.kind == OBJ_NONE;
}

static inline bool is_tensor(Object x) {
    return x.kind == OBJ_TENSOR;
}

static inline bool is_integer(Object x) {
    return x.kind == OBJ_BOOL || x.kind == OBJ_INT;
}

static inline bool is_real(Object x) {
    return is_integer(x) || x.kind == OBJ_FLOAT;
}

static inline bool is_number(Object x) {
    return is_real(x) || x.kind == OBJ_COMPLEX;
}

static inline bool is_runtime_number(Object x) {
    return x.kind == OBJ_RUNTIME_NUMBER;
}

/* A number that is known only at run time. The tests above are all false for it. */
static inline bool is_varying(Object x) {
    return x.kind == OBJ_SIZE || is_runtime_number(x);
}

/* An int or a bool, fixed or not. */
static inline bool is_whole(Object x) {
    return is_integer(x) || x.kind == OBJ_SIZE;
}

static inline bool is_condition(Object x) {
    return x.kind == OBJ_BOOL || (x.kind == OBJ_SIZE && x.is_bool);
}

/* Of a whole number. One that is larger than any size is cut to what still is. */
static inline Dim dim_of_object(Object x) {
    const int64_t most = (int64_t)1 << 60;
    return x.kind == OBJ_SIZE ? x.dim : DIM(MAX(-most, MIN(x.integer, most)));
}

static inline Object size_object(Dim d) {
    return dim_varies(d) ? (Object){OBJ_SIZE, .dim = d} : INT(dim_fixed(d));
}

static inline Object condition_object(Dim d) {
    return dim_varies(d) ? (Object){OBJ_SIZE, .dim = d, .is_bool = true} : BOOL(dim_fixed(d));
}

static inline bool is_sequence(Object x) {
    return x.kind == OBJ_TUPLE || x.kind == OBJ_LIST;
}

/* Of a number. */
static inline double real_part(Object x) {
    return is_integer(x) ? (double)x.integer : x.real;
}

static inline double imag_part(Object x) {
    return x.kind == OBJ_COMPLEX ? x.imag : 0;
}

/* As an f-string shows it: `3`, `gelu`, `(1, 2)`; a size as `[8, 5]` and a dtype as `float32`. */
const char *object_text(Tracer *t, Object x);
/* For messages: "the int 3", "a list", "a float32 tensor of shape [8, 5]". */
const char *describe(Tracer *t, Object x);

static inline bool is_complex_type(ScalarType type) {
    return type == DT_C64 || type == DT_C128;
}

/* False for the complex types, as `is_floating_point` is. */
static inline bool is_float_type(ScalarType type) {
    return type == DT_F32 || type == DT_F64;
}

/* The type of a complex type's parts, and any other type itself. */
static inline DType real_type(ScalarType type) {
    return type == DT_C64 ? DT_F32 : type == DT_C128 ? DT_F64 : (DType)type;
}

static inline ScalarType complex_type(DType parts) {
    return parts == DT_F64 ? DT_C128 : DT_C64;
}

const char *scalar_type_name(ScalarType type); /* "float32" */
