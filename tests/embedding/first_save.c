/* The first checkpoint starts the optimizer, which rearranges the weights that a clone reads. */
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>

#include "check.h"
#include "wide.h"

enum { HANDLES = 10 };

static float x[WIDE_X_LENGTH], expected[WIDE_OUTPUT_LENGTH];
static atomic_int inferences;
static atomic_bool is_saved;

static void *keep_inferring(void *clone) {
    static float y[WIDE_OUTPUT_LENGTH];
    for (; !is_saved; inferences++)
        CHECK(wide_infer(clone, x, y) == 0 && !memcmp(y, expected, sizeof y));
    return NULL;
}

static void save_beside_a_clone(void) {
    wide_model *model, *clone;
    CHECK(wide_create(&model, &(mlower_options){sizeof(mlower_options), .threads = 1}) == 0);
    CHECK(wide_clone(&clone, model) == 0 && wide_infer(model, x, expected) == 0);
    inferences = is_saved = 0;
    pthread_t other;
    CHECK(pthread_create(&other, NULL, keep_inferring, clone) == 0);
    while (!inferences)
        sched_yield();
    CHECK(wide_save_checkpoint(model, "/dev/null") == 0);
    is_saved = 1;
    CHECK(pthread_join(other, NULL) == 0);
    wide_destroy(clone);
    wide_destroy(model);
}

int main(void) {
    for (int i = 0; i < WIDE_X_LENGTH; i++)
        x[i] = (float)(i % 7);
    for (int i = 0; i < HANDLES; i++)
        save_beside_a_clone();
    return 0;
}
