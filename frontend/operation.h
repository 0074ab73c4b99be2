/*
 * How torch operations and built-in layers are defined.
 *
 * An operation is a row of a family's table in frontend/ops/FAMILY.c, listed in ops/families.def:
 *
 *     static Object cumulate(Tracer *t) {
 *         Tensor *x = tensor_arg(t, "input");
 *         int axis = axis_arg(t, "dim", x->shape.rank);
 *         return TENSOR(tensor_new(t, ir_scan(t->b, tensor_read(t, x), axis, row_data(t))));
 *     }
 *     const Operation scan_operations[] = {
 *         {"cumsum(input: Tensor, dim: int)", TORCH | METHOD | INPLACE, cumulate, FOLD_SUM},
 *         {0},
 *     };
 *
 * or a function in frontend/ops/FAMILY.torch, in the statements of a description, with any further
 * names after its forms:
 *
 *     @op(FUNCTIONAL | POINTWISE, "swish")
 *     def silu(input: Tensor, inplace: bool = False):
 *         return input * input.sigmoid()
 *
 * A built-in layer is a class in frontend/layers/FAMILY.torch. Its constructor's arguments become
 * attributes by themselves, and `device` and `dtype` are dealt with for it:
 *
 *     class PReLU:
 *         def __init__(self, num_parameters: int = 1, init: float = 0.25):
 *             self.weight = nn.Parameter(torch.full([num_parameters], init))
 *         def forward(self, input: Tensor):
 *             return F.prelu(input, self.weight)
 *
 * Signatures are Python's, with `*`, `*rest` and constant defaults; a row's may start with several
 * names, as "clamp|clip(...)". Definitions of one name are overloads, tried in order. A method gets
 * its tensor as the first argument. `axis` and `keepdims` stand for `dim` and `keepdim`, and `out=`
 * works wherever TORCH is. An annotation is any of these, joined by `|`, and also allows None where
 * that is the default:
 *
 *     Tensor, Tensors   Tensors is a list or a tuple of them
 *     bool, int         a bool and an int pass for each other, unless an overload takes it as it is
 *     float, number     any real number, which is left as it is; `number` may be complex too
 *     ints, floats      one or a sequence, always passed as a tuple. `*size: ints` takes
 *                       `f(2, 3)`, `f((2, 3))` and `f(size=(2, 3))`
 *     str, 'word'       words are checked, and a layer's JSON may give them without inner quotes
 *     dtype, device, function (a layer too), None
 *
 * In .torch files there is also:
 *
 *     def _helper(...)              with no `@op`: called by its bare name from any .torch file
 *     _NAME = constant              at the top of a file, or in a class
 *     class Conv2d(_Conv)           one base; a class whose name starts with `_` is hidden
 *     nn.Buffer(x), nn.Linear(...)  assigned to an attribute in `__init__`, where parameters may
 *                                   still be written in place
 *     setattr(self, f"weight_l{i}", ...), getattr, hasattr, isinstance, str, any, all, sorted
 *     while loops
 *     raise ShapeMismatch(message, help)
 *                                   any code of ir/diagnostics.def; `help` is optional, and the
 *                                   message starts with a verb, as for `fail`
 *     named_tuple("values indices", a, b)
 *
 * Tensor operators call `torch.add`, `sub`, `mul`, `div`, `floor_divide`, `remainder`, `pow`,
 * `matmul`, `neg`, `positive`, `abs`, `eq`, `ne`, `lt`, `le`, `gt`, `ge`, and `bitwise_` `and`,
 * `or`, `xor`, `not`, `left_shift` and `right_shift`. Either operand may be a number.
 */
#pragma once

#include "frontend/tensor.h"

typedef enum {
    /* Where the name is found. */
    TORCH = 1 << 0,          /* torch.name(x) */
    FUNCTIONAL = 1 << 1,     /* F.name(x) */
    METHOD = 1 << 2,         /* x.name() */
    PROPERTY = 1 << 3,       /* x.name */
    LINALG = 1 << 4,         /* torch.linalg.name(x) */
    SPECIAL = 1 << 5,        /* torch.special.name(x) */
    FFT = 1 << 6,            /* torch.fft.name(x) */
    INTERNAL = 1 << 7,       /* name(x), in .torch files alone */
    NN = 1 << 8,             /* nn.name(x) */
    MATH = 1 << 9,           /* math.name(x) */
    PYTHON = 1 << 10,        /* name(x) */
    LIST = 1 << 11,          /* a method of lists and tuples */
    MODULE = 1 << 12,        /* a method of modules */
    INIT = 1 << 13,          /* nn.init.name(x) */
    DISTRIBUTIONS = 1 << 14, /* torch.distributions.name(x) */
    TORCH_CUDA = 1 << 15,    /* torch.cuda.name(x) */
    AUTOGRAD = 1 << 16,      /* torch.autograd.name(x) */
    TORCH_FUNC = 1 << 17,    /* torch.func.name(x) */
    NN_UTILS = 1 << 18,      /* nn.utils.name(x) */
    DICT = 1 << 19,          /* a method of dictionaries */
    OPTIMIZER = 1 << 20,     /* a method of optimizers */

    /*
     * Also as `name_`, which writes the result into the first argument. A parameter called
     * `inplace` does the same when it is true, with no flag. Either way the body only computes a
     * result.
     */
    INPLACE = 1 << 21,
    /* Only as `name_`: `fill`, `normal`. */
    INPLACE_ONLY = 1 << 22,

    /*
     * Also takes `device`, `requires_grad`, `layout`, `pin_memory`, `memory_format` and
     * `generator`, and places the result. With no `device`, a LIKE result follows the first
     * argument's.
     */
    FACTORY = 1 << 23,
    LIKE = 1 << 24,

    /*
     * The memory order of a result that is no alias of an argument. With none of these, it is
     * contiguous.
     */
    POINTWISE = 1 << 25,     /* that of the tensor arguments */
    CHANNELS_LAST = 1 << 26, /* channels last if the first argument is */
    OWN_ORDER = 1 << 27,     /* as the body left it */

    /* All keywords come as a dictionary, in its parameter `keywords`. */
    ANY_KEYWORD = 1 << 28,

    /* The row only says why it cannot be: it gets no arguments, and is not listed. */
    REFUSED = 1 << 29,

    /* Its numbers may vary at run time, as those of every .torch function may. */
    VARYING = 1 << 30,
} Forms;

typedef struct {
    const char *signature;
    Forms forms;
    Object (*run)(Tracer *t);
    int data; /* lets rows share a function */
} Operation;

/* The arguments of the running row, by the names in its signature, already checked against it. */
Object arg(Tracer *t, const char *name);
Object arg_at(Tracer *t, int position);
bool has_arg(Tracer *t, const char *name);       /* it is in the signature, and not None */
Tensor *tensor_arg(Tracer *t, const char *name); /* NULL for None */
int64_t int_arg(Tracer *t, const char *name);
Dim size_arg(Tracer *t, const char *name); /* for a row with VARYING */
double float_arg(Tracer *t, const char *name);
bool bool_arg(Tracer *t, const char *name);
bool word_arg_is(Tracer *t, const char *name, const char *word);
ScalarType dtype_arg(Tracer *t, const char *name, ScalarType if_none);
const Sequence *sequence_arg(Tracer *t, const char *name); /* Tensors, ints, floats, `*rest` */
int axis_arg(Tracer *t, const char *name, int rank);
/* Of `ints`: no axis twice. None and () are all axes. */
AxisSet axes_arg(Tracer *t, const char *name, int rank);
/* Of `ints`: any numbers, as for `view` or `permute`. Only with VARYING may they vary. */
Shape ints_arg(Tracer *t, const char *name);
/* Of `ints`: none negative, and within the limits. */
Shape shape_arg(Tracer *t, const char *name);
int row_data(Tracer *t);

/* From a number or nested lists, as `torch.tensor`. DT_UNSET infers the type. */
Tensor *tensor_from_data(Tracer *t, Object data, ScalarType dtype);
/* `x[index]`, with any index that a description may write: a tuple of ints, slices, tensors... */
Tensor *tensor_index(Tracer *t, Tensor *x, Object index);
/* `x[index] = value`; with `accumulate`, as `index_put_` has it. */
void tensor_index_put(Tracer *t, Tensor *x, Object index, Object value, bool accumulate);

/* Calls "torch.add", "F.linear", "Tensor.sum" or "_helper": `invoke(t, name, OBJECTS(x, y))`. */
Object invoke(Tracer *t, const char *name, int count, const Object *args);
