/*
 * Picks the roots: the values that get a buffer and a kernel of their own. The rest are computed
 * again inside each kernel that needs them. A root costs nothing if its readers merge with it.
 */
#include <limits.h>

#include "passes/fuse/fuser.h"

enum {
    MOST_INLINED = 40,       /* operations in one tree */
    MOST_BROADCAST_COST = 3, /* of one that is computed again for each element that it meets */
};

/* The work of computing a value from the roots before it. */
typedef struct {
    int size, cost;
    const Value *largest; /* the largest root that it reads */
    bool reads_more;      /* another that is about as large */
} Recipe;

typedef struct {
    double times; /* that each element is read */
    bool is_broadcast;
    bool is_cut;    /* it is a root because its tree is too large */
    int overwriter; /* the id of the write that could take its buffer, or 0 */
} Demand;

Value *behind_views(Value *value) {
    while (value->op == OP_VIEW)
        value = value->args[0];
    return value;
}

static bool can_inline(const Value *value) {
    Op op = value->op;
    return op_info(op)->is_elementwise || op == OP_VIEW || op == OP_CONSTANT || op == OP_IOTA ||
           op == OP_DIM || op == OP_GATHER || op == OP_CHECK;
}

static bool is_write(const Value *value) {
    return value->op == OP_INSERT || value->op == OP_SCATTER;
}

static bool must_be_in_memory(const Value *user, int operand) {
    if (value_is_attention(user))
        return user->args[operand]->op != OP_CONSTANT;
    if (user->op == OP_FFT)
        return operand == 0 || !value_is_constant(user->args[1], 0);
    return op_info(user->op)->form == FORM_MATMUL || user->op == OP_WINOGRAD ||
           user->op == OP_COPY || user->op == OP_SIZE || (user->op == OP_GATHER && operand == 0);
}

static void measure_demand(Fuser *f, Demand *demands) {
    const Values *values = &f->function->values;
    for (int id = values->count - 1; id >= 0; id--) {
        Value *value = values->items[id];
        for (int i = 0; i < value->arg_count; i++) {
            Value *arg = value->args[i];
            if (i > 0 && arg == value->args[i - 1])
                continue;
            Demand *demand = &demands[arg->id];
            f->facts[arg->id].users++;
            if (value->op == OP_VIEW) {
                double share = (double)shape_count_hint(value->type.shape) /
                               (double)shape_count_hint(arg->type.shape);
                demand->times += demands[id].times * share;
                demand->is_broadcast |= demands[id].is_broadcast || share > 1;
            } else {
                demand->times += 1;
            }
            if (must_be_in_memory(value, i))
                f->facts[behind_views(arg)->id].is_root = true;
        }
        if (is_write(value))
            demands[behind_views(value->args[0])->id].overwriter = id;
    }
}

static void add_read(Recipe *recipe, const Value *root, int64_t bytes) {
    if (!root || root == recipe->largest)
        return;
    const Value *smaller = root;
    if (!recipe->largest || type_bytes(root->type) > type_bytes(recipe->largest->type)) {
        smaller = recipe->largest;
        recipe->largest = root;
    }
    recipe->reads_more |= smaller && 2 * type_bytes(smaller->type) >= bytes;
}

static Recipe recipe_of(const Target *target, const Value *value, const Recipe *recipes) {
    Recipe recipe = {.size = 1, .cost = op_info(value->op)->cost};
    recipe.cost +=
        value->op == OP_GATHER || value->op == OP_CHECK ? target->most_repeated_cost + 1 : 0;
    for (int i = 0; i < value->arg_count; i++) {
        if (i > 0 && value->args[i] == value->args[i - 1]) {
            recipe.size += recipes[value->args[i]->id].size;
            continue;
        }
        const Recipe *operand = &recipes[value->args[i]->id];
        recipe.size += operand->size;
        recipe.cost += operand->cost;
        recipe.reads_more |= operand->reads_more;
        add_read(&recipe, operand->largest, type_bytes(value->type));
    }
    return recipe;
}

static bool is_worth_storing(const Target *target, const Value *value, Recipe recipe,
                             Demand demand) {
    if (recipe.size > MOST_INLINED)
        return true;
    bool only_widens = value->op == OP_CAST && value->args[0]->type.dtype == DT_BF16 &&
                       recipe.cost == op_info(OP_CAST)->cost;
    if (value->op == OP_VIEW || recipe.cost == 0 || only_widens || demand.times <= 1)
        return false;
    if (demand.is_broadcast)
        return recipe.largest || recipe.cost > MOST_BROADCAST_COST;
    return recipe.cost > target->most_repeated_cost || recipe.reads_more;
}

/*
 * A tree that is too large to inline, such as the hash behind a dropout mask, is cut wherever that
 * happens to be. If a bool follows from the cut alone, that is the cheaper thing to keep.
 */
static bool is_mask_of_cut_tree(const Target *target, const Value *value, Recipe recipe,
                                const Demand *demands) {
    return target->stores_masks && value->type.dtype == DT_BOOL && value->op != OP_VIEW &&
           recipe.largest && !recipe.reads_more && demands[recipe.largest->id].is_cut &&
           recipe.largest->type.dtype != DT_BOOL && !dtype_is_float(recipe.largest->type.dtype) &&
           shape_equal(recipe.largest->type.shape, value->type.shape);
}

/* A slice that is wanted after its base is overwritten is saved, so that the write needs no copy.
 */
static void find_last_needs(Fuser *f, const Demand *demands) {
    const Values *values = &f->function->values;
    for (int id = values->count - 1; id >= 0; id--) {
        Value *value = values->items[id];
        ValueFacts *facts = &f->facts[id];
        if (value->op == OP_VIEW || value->op == OP_GATHER) {
            const Value *base = behind_views(value->args[0]);
            int overwriter = demands[base->id].overwriter;
            facts->is_root |=
                id < overwriter && overwriter < facts->last_need &&
                shape_count_hint(value->type.shape) < shape_count_hint(base->type.shape);
        }
        int need = value->op == OP_OUTPUT ? INT_MAX : facts->is_root ? id : facts->last_need;
        if (value->op == OP_STORE)
            need = values->count;
        for (int i = 0; i < value->arg_count; i++) {
            ValueFacts *operand = &f->facts[value->args[i]->id];
            if (value->op == OP_MERGE && i == 1 && operand->is_root && !operand->kept_for)
                operand->kept_for = value;
            else
                operand->last_need = MAX(operand->last_need, need);
        }
        if (value->op == OP_STORE)
            f->facts[value->args[0]->id].ends_in = value->attr.global;
        else if (facts->ends_in && value->op == OP_MERGE)
            f->facts[value->args[0]->id].ends_in = f->facts[value->args[1]->id].ends_in =
                facts->ends_in;
        else if (facts->ends_in && (is_write(value) || value->op == OP_VIEW))
            f->facts[value->args[0]->id].ends_in = facts->ends_in;
    }
}

/* Top-k and medians read a slice of an order. Its ends must be known when the sort runs. */
static void note_read_of_order(ValueFacts *facts, const Value *sort, const Value *user) {
    Dim first, last, unread[2] = {{0}, {0}};
    Shape shape = sort->type.shape;
    if (user->op == OP_VIEW &&
        view_range(value_view(user), shape, sort->attr.axis, &first, &last)) {
        unread[0] = first;
        unread[1] = dim_sub(shape.dims[sort->attr.axis], dim_add(last, 1));
    }
    for (int i = 0; i < 2; i++) {
        Dim places = dim_comes_from_data(unread[i]) ? DIM(0) : unread[i];
        facts->unread[i] = facts->data_users ? dim_smaller(facts->unread[i], places) : places;
    }
}

static void count_readers(Fuser *f) {
    const Values *values = &f->function->values;
    for (int id = values->count - 1; id >= 0; id--) {
        const Value *value = values->items[id];
        int kernels = f->facts[id].is_root ? 1 : f->facts[id].readers;
        if (value->op == OP_SECOND_RESULT) {
            f->facts[value->args[0]->id].second_result = value;
            continue;
        }
        if (value_is_attention(value) && value->op != OP_ATTENTION)
            f->facts[value->args[ATTENTION_STATISTICS]->id]
                .attention_grads[value->op == OP_ATTENTION_KEY_GRAD] = value;
        for (int i = 0; i < value->arg_count; i++) {
            ValueFacts *operand = &f->facts[value->args[i]->id];
            if (value->args[i]->op == OP_ARGSORT)
                note_read_of_order(operand, value->args[i], value);
            operand->data_users++;
            operand->readers = MIN(operand->readers + kernels, 2);
            if (value->op == OP_CONCAT || (value->op == OP_VIEW && f->facts[id].joiner))
                operand->joiner = value;
        }
    }
}

void choose_roots(Fuser *f) {
    int count = f->function->values.count;
    Demand *demands = NEW_ARRAY(f->arena, Demand, count);
    Recipe *recipes = NEW_ARRAY(f->arena, Recipe, count);
    measure_demand(f, demands);
    VEC_EACH (item, f->function->values) {
        const Value *value = *item;
        ValueFacts *facts = &f->facts[value->id];
        if (can_inline(value) && !facts->is_root) {
            const Target *target = target_of(f->function, value);
            Recipe recipe = recipes[value->id] = recipe_of(target, value, recipes);
            bool does_work = value->op != OP_VIEW && value->arg_count > 0;
            facts->is_root = (f->options->no_fusion && does_work) ||
                             is_worth_storing(target, value, recipe, demands[value->id]) ||
                             is_mask_of_cut_tree(target, value, recipe, demands);
            demands[value->id].is_cut = recipe.size > MOST_INLINED;
        } else {
            facts->is_root = true;
        }
        if (facts->is_root)
            recipes[value->id] = (Recipe){.size = 1, .largest = value};
    }
    find_last_needs(f, demands);
    count_readers(f);
}
