/* Prints Whisper's tokens for up to 30 seconds of speech, which it reads as raw floats: one channel at 16 kHz.
 * docs/methods.md says how to build it. */
#include <stdio.h>

#include "whisper.h"

enum { SAMPLES = 30 * 16000, END_OF_TEXT = 50257, DETECT_LANGUAGE = -1 };

int main(int argc, char **argv) {
    static float samples[SAMPLES];
    FILE *file = argc == 3 ? fopen(argv[2], "rb") : NULL;
    if (!file || !fread(samples, sizeof *samples, SAMPLES, file)) {
        fprintf(stderr, "Usage: transcribe whisper.weights samples.f32\n");
        return 2;
    }
    fclose(file);

    int32_t language = DETECT_LANGUAGE, token = 0;
    const int64_t all[] = {SAMPLES}, one[] = {1};
    pumice_array in_samples = pumice_host_array(samples, PUMICE_F32, 1, all);
    pumice_array in_language = pumice_host_array(&language, PUMICE_I32, 1, one);
    pumice_array out_token = pumice_host_array(&token, PUMICE_I32, 1, one);

    whisper_handle *whisper;
    pumice_load_options options = {.weights_path = argv[1]};
    pumice_status status = whisper_create(NULL, &options, &whisper);
    if (status == PUMICE_OK) status = whisper_listen_run(whisper, &in_samples, &in_language);
    while (status == PUMICE_OK && token != END_OF_TEXT) {
        status = whisper_step_run(whisper, &out_token);
        if (status == PUMICE_OK) printf("%d%c", (int)token, token == END_OF_TEXT ? '\n' : ' ');
    }
    if (status != PUMICE_OK) fprintf(stderr, "%s\n", pumice_error_message());
    whisper_destroy(whisper);
    return status != PUMICE_OK;
}
