/* Sizes that vary, and a shape from data. Each array has just the length that its call may use. */
#include "sized.h"

#include <string.h>

#include "check.h"

static int64_t axis(sized_model *model, const char *name, int which) {
    int64_t dims[2];
    CHECK(sized_shape(model, name, dims) == 0);
    return dims[which];
}

static void check_inference(sized_model *model) {
    float x[4] = {1, -2, 3, -4}, y[4], kept[SIZED_KEPT_MAX_LENGTH] = {0}, both[8];
    CHECK(axis(model, "x", 1) == 3 && sized_set_size(model, "length", 4) == 0);
    CHECK(axis(model, "y", 1) == 4 && axis(model, "goal", 0) == 5);
    CHECK(axis(model, "twice.z", 0) == 4 && axis(model, "twice.both", 0) == 8);
    CHECK(axis(model, "kept", 0) == SIZED_KEPT_MAX_LENGTH);
    CHECK(sized_infer(model, x, y, kept) == 0 && y[3] == -4 && kept[1] == 3 && kept[2] == 0);
    CHECK(sized_run_twice(model, x, both) == 0 && both[4] == 1 && both[7] == -4);
    CHECK(axis(model, "kept", 0) == 2);
}

static void check_mistakes(sized_model *model) {
    int64_t dims[2];
    CHECK(sized_set_size(model, "length", 7) &&
          strstr(sized_error(model), "`length` is 7, outside its range of 2 to 6"));
    CHECK(sized_set_shapes(model, "infer", (int64_t[]){2, 3, 5}) &&
          strstr(sized_error(model), "[3, 5], but must have [1, 5]"));
    CHECK(sized_shape(model, "twice.x", dims) && strstr(sized_error(model), "`twice.x`"));
    CHECK(axis(model, "x", 1) == 4);
}

static void check_training(sized_model *model) {
    float x[2] = {1, 5}, goal[3] = {100, 1, 1}, loss, scale;
    int64_t shapes[2];
    CHECK(sized_set_shapes(model, "train_step", (int64_t[]){2, 1, 2, 1, 3}) == 0);
    CHECK(sized_train_step(model, x, goal, &loss) == 0 && loss == 2);
    CHECK(sized_get(model, "scale", &scale, sizeof scale) == 0 && scale == -2);
    CHECK(sized_output_shapes(model, "run_twice", shapes) == 0 && shapes[0] == 1 && shapes[1] == 4);
}

int main(void) {
    CHECK(SIZED_X_LENGTH == 3 && SIZED_X_DIM1 == 3 && SIZED_X_MAX_LENGTH == 6);
    CHECK(SIZED_GOAL_MAX_LENGTH == 7 && SIZED_TWICE_BOTH_MAX_LENGTH == 12);
    sized_model *model, *copy;
    CHECK(sized_create(&model, NULL) == 0);
    check_inference(model);
    check_mistakes(model);
    CHECK(sized_clone(&copy, model) == 0);
    check_training(model);
    CHECK(axis(copy, "x", 1) == 4);
    sized_destroy(copy);
    sized_destroy(model);
    return 0;
}
