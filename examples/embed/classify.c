/* Reads digits with the embedded weights, then learns a handwriting that is new to them. */
#include <stdio.h>
#include <stdlib.h>

#include "digits.h"

enum { SIDE = 8, SAMPLE_COUNT = 4, ROUNDS = 20 };

static const int64_t labels[SAMPLE_COUNT] = {0, 1, 7, 9};
static const char drawing[SIDE][SAMPLE_COUNT][SIDE + 1] = {
    {"...##...", "....##..", "#######.", "..####.."},
    {"..####..", "...#.#..", "......#.", "..#..#.."},
    {"..#..#..", "..#..#..", "......#.", "..#..#.."},
    {"..#..#..", ".#...#..", "......#.", "..####.."},
    {"..#..#..", ".....#..", "......#.", ".....#.."},
    {"..#..#..", ".....#..", "......#.", ".....#.."},
    {"..####..", ".....#..", "......#.", ".....#.."},
    {"...##...", ".....#..", "......#.", ".....#.."},
};

static void check(const digits_model *model, int status) {
    if (status != 0) {
        fprintf(stderr, "classify: %s\n", digits_error(model));
        exit(EXIT_FAILURE);
    }
}

static void draw(int sample, float image[DIGITS_IMAGE_LENGTH]) {
    for (int i = 0; i < DIGITS_IMAGE_LENGTH; i++)
        image[i] = drawing[i / SIDE][sample][i % SIDE] == '#' ? 16.0f : 0.0f;
}

static void classify(digits_model *model, const char *when) {
    printf("%s:", when);
    for (int sample = 0; sample < SAMPLE_COUNT; sample++) {
        float image[DIGITS_IMAGE_LENGTH], logits[DIGITS_LOGITS_LENGTH];
        draw(sample, image);
        check(model, digits_infer(model, image, logits));
        int best = 0;
        for (int digit = 1; digit < DIGITS_LOGITS_LENGTH; digit++)
            if (logits[digit] > logits[best])
                best = digit;
        printf(" %d", best);
    }
    printf("\n");
}

static void learn(digits_model *model) {
    /* Small steps, so that it keeps what it knows. */
    check(model, digits_set_lr_scale(model, 0.1));
    for (int step = 0; step < ROUNDS * SAMPLE_COUNT; step++) {
        float image[DIGITS_IMAGE_LENGTH], loss;
        draw(step % SAMPLE_COUNT, image);
        check(model, digits_train_step(model, image, &labels[step % SAMPLE_COUNT], &loss));
    }
}

int main(void) {
    digits_model *model;
    int status = digits_create(&model, NULL);
    check(model, status);
    classify(model, "before learning");
    learn(model);
    classify(model, "after learning");
    digits_destroy(model);
    return EXIT_SUCCESS;
}
