/* One handle of line.json, which needs its weights, among threads and across forks. */
#include <math.h>
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"
#include "line.h"

/* A child that inherits ASan's allocator while another thread holds its lock would hang, and TSan
 * ends a child that starts a thread. */
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
enum { TURNS = 200, FORKS = 0 };
#else
enum { TURNS = 200, FORKS = 5 };
#endif

static line_model *model;
static atomic_bool is_over;

/* y = x[0] + 2 x[1] + 3. */
static int infers(line_model *handle, float first) {
    float x[LINE_X_LENGTH] = {first, 1, first, 2}, y[LINE_Y_LENGTH];
    return line_infer(handle, x, y, NULL) == 0 && y[0] == first + 5 && y[1] == first + 7;
}

static void *keep_inferring(void *unused) {
    while (!is_over)
        CHECK(infers(model, 100));
    return unused;
}

static void check_child(int is_on_gpu) {
    alarm(60);
    line_model *clone;
    CHECK(infers(model, 1) == !is_on_gpu);
    CHECK(!is_on_gpu || strstr(line_error(model), "forked"));
    CHECK(line_clone(&clone, model) == is_on_gpu);
    line_destroy(model);
    CHECK(infers(clone, 2) == !is_on_gpu);
    line_destroy(clone);
    _exit(0);
}

static void check_sharing(int is_on_gpu) {
    pthread_t other;
    CHECK(pthread_create(&other, NULL, keep_inferring, NULL) == 0);
    for (int turn = 0; turn < TURNS; turn++)
        CHECK(infers(model, (float)turn));
    for (int status, i = 0; i < FORKS; i++) {
        if (fork() == 0)
            check_child(is_on_gpu);
        CHECK(wait(&status) > 0 && status == 0);
    }
    is_over = 1;
    CHECK(pthread_join(other, NULL) == 0);
}

static void check_weights(void) {
    float bias;
    CHECK(!infers(model, 0) && strstr(line_error(model), "needs its weights"));
    CHECK(line_get(model, "fc.bias", &bias, sizeof bias) && line_save_weights(model, "none"));
    CHECK(line_load_weights(model, "adapter") && strstr(line_error(model), "`fc.weight`"));
    CHECK(line_load_weights(model, "base") == 0 && line_load_weights(model, "adapter") == 0);
    CHECK(infers(model, 0));
}

/* The loss is finite, and the gradient of the weight is not. */
static void check_spoiling(void) {
    float x[LINE_X_LENGTH] = {1e30F, -5e29F}, wanted[LINE_WANTED_LENGTH] = {1e15F}, loss;
    CHECK(line_train_step(model, x, wanted, &loss) == 0 && isfinite(loss));
    CHECK(line_save_weights(model, "none") && strstr(line_error(model), "`fc.weight` has become"));
    CHECK(line_save_checkpoint(model, "none") && access("none", F_OK) != 0);
    CHECK(line_load_weights(model, "base") == 0 && line_save_weights(model, "sound") == 0);
}

int main(int count, char **words) {
    mlower_options options = {sizeof options, .threads = 2};
    CHECK(line_create(&model, &options) == 0);
    check_weights();
    check_sharing(strcmp(words[count - 1], "cpu") != 0);
    check_spoiling();
    line_destroy(model);
    return 0;
}
