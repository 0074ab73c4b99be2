#include "runtime/shapes.h"

#include <inttypes.h>

uint64_t mlrt_sizes_used(const MlrtInput *input, int64_t first_axis) {
    uint64_t used = 0;
    for (int64_t axis = first_axis; input->axes && axis < input->tensor.rank; axis++)
        used |= input->axes[axis].sizes;
    return used;
}

bool mlrt_note_sizes(const MlrtModel *model, const MlrtInput *input, int64_t first_axis,
                     const MlrtSizes *sizes, MlrtError *error) {
    uint64_t used = mlrt_sizes_used(input, first_axis);
    const char *separator = "";
    if (used)
        mlrt_error_append(error, "\nnote: that is for");
    for (int64_t i = 0; i < model->size_name_count; i++)
        if (used & mlrt_size_bit(i)) {
            mlrt_error_append(error, "%s %s=%" PRId64, separator, model->size_names[i],
                              sizes->values[i]);
            separator = ",";
        }
    return false;
}

/*
 * An axis such as `length` or `2 * length + 1` gives its size at once. The sizes that are left, as
 * `length` is by an axis `batch * length`, keep their values if those fit, and else are searched
 * for.
 */
typedef struct {
    const MlrtModel *model;
    MlrtShapes shapes;
    MlrtSizes trial, found;
    int fit_count;
} Solver;

static bool is_telling(const MlrtShapes *shapes, int64_t input, int64_t axis) {
    const MlrtInput *wanted = &shapes->entry->inputs[input];
    return wanted->axes && wanted->axes[axis].sizes &&
           shapes->given[input].tensor.rank == wanted->tensor.rank &&
           (axis > 0 || !(wanted->axes[axis].sizes & shapes->counting_rows));
}

#define EACH_TELLING_AXIS(input, axis, shapes)                                                     \
    for (int64_t input = 0; (input) < (shapes)->entry->input_count; (input)++)                     \
        for (int64_t axis = 0; (axis) < (shapes)->entry->inputs[input].tensor.rank; (axis)++)      \
            if (is_telling(shapes, input, axis))

/* Whether the axes that use no size but the known ones have their given extents. */
static bool fits(const Solver *solver, uint64_t unknown) {
    EACH_TELLING_AXIS(i, axis, &solver->shapes) {
        const MlrtInput *input = &solver->shapes.entry->inputs[i];
        if (!(input->axes[axis].sizes & unknown) &&
            mlrt_dim(input->dims[axis], solver->trial.values) !=
                solver->shapes.given[i].tensor.shape[axis])
            return false;
    }
    return true;
}

/* Stops at the second fit. */
static void search(Solver *solver, uint64_t unknown) {
    if (!fits(solver, unknown))
        return;
    if (!unknown) {
        if (solver->fit_count++ == 0)
            solver->found = solver->trial;
        return;
    }
    int size = __builtin_ctzll(unknown);
    MlrtRange range = solver->model->size_ranges[size];
    for (int64_t value = range.min; value <= range.max && solver->fit_count < 2; value++) {
        solver->trial.values[size] = value;
        search(solver, unknown & ~mlrt_size_bit(size));
    }
}

static bool refuse_ambiguous(const Solver *solver, MlrtError *error) {
    int size = 0;
    MlrtSizes second = solver->trial;
    while (second.values[size] == solver->found.values[size])
        size++;
    return mlrt_fail(error,
                     "the shapes do not say whether the size `%s` is %" PRId64 " or %" PRId64
                     "\nhelp: make it an axis of an input",
                     solver->model->size_names[size], solver->found.values[size],
                     second.values[size]);
}

/* Gives the sizes that no axis gave. */
static uint64_t solve_linear_axes(Solver *solver, MlrtError *error) {
    uint64_t used = 0, known = 0;
    EACH_TELLING_AXIS(i, axis, &solver->shapes) {
        const MlrtTensor *given = &solver->shapes.given[i].tensor;
        const char *path = solver->shapes.given[i].path;
        MlrtAxis form = solver->shapes.entry->inputs[i].axes[axis];
        used |= form.sizes;
        if (!form.slope || form.sizes & known || (given->shape[axis] - form.offset) % form.slope)
            continue;
        int size = __builtin_ctzll(form.sizes);
        solver->trial.values[size] = (given->shape[axis] - form.offset) / form.slope;
        if (!mlrt_check_in_range(solver->model, size, solver->trial.values[size], error))
            return mlrt_error_prepend(error, "%s%s`%s` has shape %s: ", path ? path : "",
                                      path ? ": " : "", given->name, mlrt_shape_phrase(given).text);
        known |= form.sizes;
    }
    return used & ~known;
}

bool mlrt_read_sizes(const MlrtModel *model, MlrtShapes shapes, MlrtSizes *sizes,
                     MlrtError *error) {
    Solver solver = {model, shapes, .trial = *sizes};
    uint64_t unknown = solve_linear_axes(&solver, error);
    if (error->failed)
        return false;
    solver.found = solver.trial;
    if (!fits(&solver, 0))
        search(&solver, unknown);
    *sizes = solver.found;
    return solver.fit_count < 2 || refuse_ambiguous(&solver, error);
}
