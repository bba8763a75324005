/* Continues a prompt with the greedy tokens of the module that language_model.py builds.
 * docs/methods.md says how to build it. */
#include <stdio.h>
#include <stdlib.h>

#include "language_model.h"

enum { LONGEST_PROMPT = 2048 };

/* Runs `count` tokens from `*position` on, and leaves the most likely next one in tokens[0]. */
static pumice_status advance(language_model_handle *model, int64_t *tokens, int64_t count, int64_t *position) {
    static int64_t positions[LONGEST_PROMPT];
    for (int64_t i = 0; i < count; i++) positions[i] = (*position)++;
    const int64_t shape[] = {1, count};
    pumice_array in_tokens = pumice_host_array(tokens, PUMICE_I64, 2, shape);
    pumice_array in_positions = pumice_host_array(positions, PUMICE_I64, 1, shape + 1);

    pumice_array out = {0};
    pumice_status status = (count > 1 ? language_model_prefill_shapes : language_model_decode_shapes)(
        model, &in_tokens, &in_positions, &out);
    if (status != PUMICE_OK) return status;
    float *logits = out.host = malloc(pumice_array_nbytes(&out));
    status = (count > 1 ? language_model_prefill_run : language_model_decode_run)(model, &in_tokens, &in_positions, &out);
    if (status == PUMICE_OK) {
        const float *last = logits + (count - 1) * out.shape[2];
        tokens[0] = 0;
        for (int64_t token = 1; token < out.shape[2]; token++)
            if (last[token] > last[tokens[0]]) tokens[0] = token;
    }
    free(logits);
    return status;
}

int main(int argc, char **argv) {
    static int64_t tokens[LONGEST_PROMPT];
    int64_t count = argc - 3, position = 0;
    if (count < 1 || count > LONGEST_PROMPT) {
        fprintf(stderr, "Usage: generate language_model.weights NEW_TOKENS TOKEN...\n");
        return 2;
    }
    for (int i = 0; i < count; i++) tokens[i] = atoi(argv[3 + i]);

    language_model_handle *model;
    pumice_load_options options = {.weights_path = argv[1]};
    pumice_status status = language_model_create(NULL, &options, &model);
    for (int left = atoi(argv[2]); status == PUMICE_OK && left > 0; left--, count = 1) {
        status = advance(model, tokens, count, &position);
        if (status == PUMICE_OK) printf("%d%c", (int)tokens[0], left > 1 ? ' ' : '\n');
    }
    if (status != PUMICE_OK) fprintf(stderr, "%s\n", pumice_error_message());
    language_model_destroy(model);
    return status != PUMICE_OK;
}
