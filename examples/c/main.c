/* Blurs one bright pixel, and prints the result. */
#include <stdio.h>

#include "blur.h"

enum { HEIGHT = 5, WIDTH = 7 };

int main(void) {
    static float pixels[HEIGHT][WIDTH], blurred[HEIGHT][WIDTH];
    pixels[2][3] = 9;
    const int64_t shape[] = {HEIGHT, WIDTH};
    pumice_array img = pumice_host_array(pixels, PUMICE_F32, 2, shape);
    pumice_array out = pumice_host_array(blurred, PUMICE_F32, 2, shape);

    blur_handle *blur;
    pumice_status status = blur_create(NULL, NULL, &blur);
    if (status == PUMICE_OK) status = blur_run(blur, &img, 2.0f, &out);
    blur_destroy(blur);
    if (status != PUMICE_OK) {
        fprintf(stderr, "%s\n", pumice_error_message());
        return 1;
    }

    for (int y = 0; y < HEIGHT; y++)
        for (int x = 0; x < WIDTH; x++) printf("%.1f%c", blurred[y][x], x + 1 < WIDTH ? ' ' : '\n');
    return 0;
}
