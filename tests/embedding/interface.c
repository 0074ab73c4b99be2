/* Every function of a library, on line.json. Linked with --wrap for the allocators. */
#include <float.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "check.h"
#include "line.h"

static atomic_int allocations;

#define COUNTED(Result, name, parameters, arguments)                                               \
    Result __real_##name parameters;                                                               \
    Result __wrap_##name parameters {                                                              \
        allocations++;                                                                             \
        return __real_##name arguments;                                                            \
    }

COUNTED(void *, malloc, (size_t bytes), (bytes))
COUNTED(void *, calloc, (size_t count, size_t bytes), (count, bytes))
COUNTED(void *, realloc, (void *old, size_t bytes), (old, bytes))
COUNTED(void *, aligned_alloc, (size_t alignment, size_t bytes), (alignment, bytes))
COUNTED(void *, mmap, (void *at, size_t bytes, int access, int flags, int file, long offset),
        (at, bytes, access, flags, file, offset))

static const float x[LINE_X_LENGTH] = {1, 2, 3, 4}, wanted[LINE_WANTED_LENGTH] = {6, 12};

static line_model *seeded(uint64_t seed) {
    mlower_options options = {sizeof options, .threads = 2, .seed = seed};
    line_model *model;
    CHECK(line_create(&model, &options) == 0);
    return model;
}

/* y = x[0] + 2 x[1] + 3, which is {8, 14} on `x`. */
static line_model *known(void) {
    line_model *model = seeded(0);
    CHECK(line_set(model, "fc.weight", (float[]){1, 2}, 2 * sizeof(float)) == 0);
    CHECK(line_set(model, "fc.bias", (float[]){3}, sizeof(float)) == 0);
    return model;
}

static float bias(line_model *model) {
    float value;
    CHECK(line_get(model, "fc.bias", &value, sizeof value) == 0);
    return value;
}

static void initial_values_follow_the_seed(void) {
    line_model *a = seeded(1), *b = seeded(1), *c = seeded(2);
    CHECK(bias(a) == bias(b) && bias(a) != bias(c));
    line_destroy(a);
    line_destroy(b);
    line_destroy(c);
}

static void infers_with_state_and_sizes(void) {
    line_model *model = known();
    float y[LINE_Y_LENGTH], calls;
    CHECK(line_infer(model, x, y, &calls) == 0 && y[0] == 8 && y[1] == 14 && calls == 1);
    CHECK(line_infer(model, x, NULL, &calls) == 0 && calls == 2);
    CHECK(line_reset(model) == 0);
    CHECK(line_infer(model, x, y, &calls) == 0 && calls == 1);

    y[1] = -1;
    CHECK(line_set_size(model, "batch", 1) == 0);
    CHECK(line_infer(model, x + 2, y, &calls) == 0 && y[0] == 14 && y[1] == -1 && calls == 1);
    line_destroy(model);
}

/* Both rows are 2 too high: the loss is 4, and so is the gradient of the bias. */
static void trains(void) {
    line_model *model = known();
    float loss, y[LINE_Y_LENGTH];
    CHECK(line_set_lr_scale(model, 0.5) == 0);
    CHECK(line_train_step(model, x, wanted, &loss) == 0 && loss == 4 && bias(model) == 2.75f);
    CHECK(line_infer(model, x, y, NULL) == 0 && y[0] == 5.75f);
    line_destroy(model);

    model = known();
    CHECK(line_set_lr(model, 0, 0.5) == 0 && line_set_lr_scale(model, 0.5) == 0);
    CHECK(line_set_lr(model, 1, 0.5) != 0 && line_set_lr(model, -1, 0.5) != 0);
    CHECK(line_train_step(model, x, wanted, NULL) == 0 && bias(model) == 2);

    /* With no momentum, a batch that fits moves nothing. */
    float fitted[LINE_Y_LENGTH];
    CHECK(line_set_momentum(model, 0, 0) == 0 && line_set_momentum(model, 0, 1) != 0);
    CHECK(line_infer(model, x, fitted, NULL) == 0);
    CHECK(line_train_step(model, x, fitted, NULL) == 0 && bias(model) == 2);
    line_destroy(model);
}

static void saves_and_resumes(void) {
    line_model *model = known(), *loaded = seeded(1), *resumed = seeded(1);
    CHECK(line_train_step(model, x, wanted, NULL) == 0);
    CHECK(line_save_weights(model, "weights") == 0 && line_load_weights(loaded, "weights") == 0);
    CHECK(line_save_checkpoint(model, "run") == 0 && line_load_checkpoint(resumed, "run") == 0);
    CHECK(bias(loaded) == bias(model));

    CHECK(line_train_step(model, x, wanted, NULL) == 0);
    CHECK(line_train_step(loaded, x, wanted, NULL) == 0);
    CHECK(line_train_step(resumed, x, wanted, NULL) == 0);
    CHECK(bias(resumed) == bias(model));
    CHECK(bias(loaded) != bias(model)); /* it lacks the momentum */
    line_destroy(model);
    line_destroy(loaded);
    line_destroy(resumed);
}

static void fails_with_a_message(void) {
    line_model *model = known();
    float y[LINE_Y_LENGTH];
    CHECK(line_load_weights(model, "absent") && strstr(line_error(model), "absent"));
    CHECK(line_load_checkpoint(model, "absent") && strstr(line_error(model), "absent"));
    CHECK(line_save_weights(model, "no/folder") && strstr(line_error(model), "no/folder"));
    CHECK(line_get(model, "fc.wieght", y, sizeof y) && strstr(line_error(model), "fc.wieght"));
    CHECK(line_set(model, "fc.bias", x, sizeof x) && strstr(line_error(model), "fc.bias"));
    CHECK(line_set_size(model, "batch", 77) && strstr(line_error(model), "77"));
    CHECK(line_train_step(model, (float[]){FLT_MAX, FLT_MAX, 0, 0}, wanted, NULL));
    CHECK(strstr(line_error(model), "loss"));
    CHECK(line_infer(model, x, y, NULL) == 0 && y[0] == 8);
    line_destroy(model);
    line_destroy(NULL);
}

static void steps_leave_no_trace(void) {
    line_model *model = known();
    float y[LINE_Y_LENGTH];
    int before = allocations;
    for (int i = 0; i < 3; i++)
        CHECK(line_train_step(model, x, wanted, NULL) == 0 && line_infer(model, x, y, NULL) == 0);
    CHECK(allocations == before);
    volatile float least = FLT_MIN, half = least / 2;
    CHECK(half * 2 == least); /* subnormals are still there */
    line_destroy(model);
}

static void *infer_often(void *clone) {
    float y[LINE_Y_LENGTH], calls;
    for (int i = 1; i <= 50; i++)
        CHECK(line_infer(clone, x, y, &calls) == 0 && y[1] == 14 && calls == (float)i);
    line_destroy(clone);
    return NULL;
}

static void clones_infer_at_once(void) {
    line_model *model = known(), *clones[4];
    pthread_t threads[4];
    for (int i = 0; i < 4; i++)
        CHECK(line_clone(&clones[i], model) == 0);
    for (int i = 0; i < 4; i++)
        CHECK(pthread_create(&threads[i], NULL, infer_often, clones[i]) == 0);
    line_destroy(model); /* the weights last as long as any handle */
    for (int i = 0; i < 4; i++)
        pthread_join(threads[i], NULL);
}

static float first_output(line_model *model) {
    float y[LINE_Y_LENGTH];
    CHECK(line_infer(model, x, y, NULL) == 0);
    return y[0];
}

/* Inference reads a packed copy of the weight, which every kind of change must renew. */
static void packed_weights_stay_fresh(void) {
    line_model *model = known(), *clone;
    CHECK(line_clone(&clone, model) == 0 && line_save_weights(model, "known") == 0);
    CHECK(first_output(clone) == 8 && first_output(model) == 8);
    CHECK(line_set_lr_scale(model, 0.5) == 0 && line_train_step(model, x, wanted, NULL) == 0);
    CHECK(first_output(clone) == 5.75f && first_output(model) == 5.75f);
    CHECK(line_load_weights(model, "known") == 0);
    CHECK(first_output(clone) == 8 && first_output(model) == 8);
    CHECK(line_set(clone, "fc.weight", (float[]){2, 2}, 2 * sizeof(float)) == 0);
    CHECK(first_output(model) == 9 && first_output(clone) == 9);
    line_destroy(clone);
    line_destroy(model);
}

int main(void) {
    initial_values_follow_the_seed();
    infers_with_state_and_sizes();
    trains();
    saves_and_resumes();
    fails_with_a_message();
    steps_leave_no_trace();
    clones_infer_at_once();
    packed_weights_stay_fresh();
    return EXIT_SUCCESS;
}
