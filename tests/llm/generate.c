/* Continues the tokens on the command line greedily, with a model that was built under the name "tiny". */
#include <stdio.h>
#include <stdlib.h>

#include "tiny.h"

int main(int count, char **words) {
    int32_t prompt[64], token;
    int64_t length = count - 1, one = 1;
    for (int i = 0; i < length; i++) prompt[i] = atoi(words[i + 1]);
    pumice_array tokens = pumice_host_array(prompt, PUMICE_I32, 1, &length);
    pumice_array chosen = pumice_host_array(&token, PUMICE_I32, 1, &one);

    tiny_handle *model;
    if (tiny_create(NULL, NULL, &model) || tiny_prefill_run(model, &tokens, 0)) return 1;
    for (int32_t position = (int32_t)length; position < length + 4; position++) {
        if (tiny_sample_run(model, 0, 0, position, &chosen) || tiny_decode_run(model, position)) return 1;
        printf("%d\n", token);
    }
    tiny_destroy(model);
    return 0;
}
