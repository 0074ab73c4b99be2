/* Continues a prompt with the likeliest tokens. generate.py exports the model and builds this. */
#include <stdio.h>
#include <stdlib.h>

#include "decoder.h"

enum { FIRST_TOKEN = 3 }; /* among the arguments */

static void check(const decoder_model *model, int status) {
    if (status != 0) {
        fprintf(stderr, "generate: %s\n", decoder_error(model));
        exit(EXIT_FAILURE);
    }
}

/* The model keeps the keys and values of all earlier calls, so it takes only what is new. */
static int64_t next_token(decoder_model *model, const int64_t *tokens, int length) {
    static float logits[DECODER_LOGITS_MAX_LENGTH];
    check(model, decoder_set_size(model, "length", length));
    check(model, decoder_infer(model, tokens, logits));
    int64_t best = 0;
    for (int64_t token = 1; token < DECODER_LOGITS_MAX_LENGTH; token++)
        if (logits[token] > logits[best])
            best = token;
    return best;
}

int main(int argc, char **argv) {
    int64_t tokens[DECODER_INPUT_IDS_MAX_LENGTH];
    int length = argc - FIRST_TOKEN;
    if (length < 1 || length > DECODER_INPUT_IDS_MAX_LENGTH) {
        fprintf(stderr, "usage: generate WEIGHTS COUNT TOKEN...\n");
        return EXIT_FAILURE;
    }
    for (int i = 0; i < length; i++)
        tokens[i] = strtoll(argv[FIRST_TOKEN + i], NULL, 10);

    decoder_model *model;
    int status = decoder_create(&model, NULL);
    check(model, status);
    check(model, decoder_load_weights(model, argv[1]));
    for (long count = strtol(argv[2], NULL, 10); count > 0; count--) {
        tokens[0] = next_token(model, tokens, length);
        length = 1;
        printf("%lld\n", (long long)tokens[0]);
    }
    decoder_destroy(model);
    return EXIT_SUCCESS;
}
