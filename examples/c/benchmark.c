/* Times a pipeline named `subject` that maps one f32 array to another. benchmark.py builds and runs this.
 *
 * Usage: benchmark batched|one-by-one CACHE_FOLDER CALLS EXTENT...
 * It reads input.bin, writes output.bin, and prints seconds as JSON.
 */
#define _POSIX_C_SOURCE 200809L
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "subject.h"

static double now(void) {
    struct timespec moment;
    clock_gettime(CLOCK_MONOTONIC, &moment);
    return (double)moment.tv_sec + (double)moment.tv_nsec * 1e-9;
}

static void require(bool condition, const char *problem) {
    if (condition) return;
    fprintf(stderr, "%s\n", problem);
    exit(1);
}

static void check(pumice_status status) {
    require(status == PUMICE_OK, pumice_error_message());
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void transfer(const pumice_array *array, const char *path, bool is_input) {
    size_t nbytes = (size_t)pumice_array_nbytes(array);
    void *data = malloc(nbytes);
    FILE *file = fopen(path, is_input ? "rb" : "wb");
    require(data && file, path);
    if (!is_input) check(pumice_buffer_read(array->buffer, 0, data, nbytes));
    require((is_input ? fread(data, 1, nbytes, file) : fwrite(data, 1, nbytes, file)) == nbytes, path);
    if (is_input) check(pumice_buffer_write(array->buffer, 0, data, nbytes));
    fclose(file);
    free(data);
}

int main(int argc, char **argv) {
    require(argc > 4 && argc - 4 <= PUMICE_MAX_RANK && atoi(argv[3]) > 0, "Run benchmark.py instead.");
    pumice_load_options load_options = {0};
    load_options.one_by_one = strcmp(argv[1], "one-by-one") == 0;
    pumice_device_options device_options = {0};
    device_options.cache_directory = argv[2];
    size_t calls = (size_t)atoi(argv[3]);
    int64_t shape[PUMICE_MAX_RANK];
    for (int i = 4; i < argc; i++) shape[i - 4] = atoll(argv[i]);

    pumice_device *device;
    subject_handle *subject;
    double start = now();
    check(pumice_device_create(&device_options, &device));
    double opened = now();
    check(subject_create(device, &load_options, &subject));
    double loaded = now();

    pumice_array input = pumice_buffer_array(NULL, 0, PUMICE_F32, argc - 4, shape), output = input;
    check(subject_shapes(subject, &input, &output));
    check(pumice_buffer_create(device, pumice_array_nbytes(&input), &input.buffer));
    check(pumice_buffer_create(device, pumice_array_nbytes(&output), &output.buffer));
    transfer(&input, "input.bin", true);
    double *seconds = (double *)malloc(calls * sizeof *seconds);
    require(seconds != NULL, "Out of memory.");
    for (size_t i = 0; i < calls; i++) {
        double before = now();
        check(subject_run(subject, &input, &output));
        check(pumice_device_wait(device));
        seconds[i] = now() - before;
    }
    transfer(&output, "output.bin", false);

    double first = seconds[0];
    qsort(seconds, calls, sizeof *seconds, ascending);
    printf("{\"open\": %g, \"load\": %g, \"first_call\": %g, \"call\": %g}\n", opened - start, loaded - opened, first,
           seconds[calls / 2]);
    free(seconds);
    pumice_buffer_destroy(input.buffer);
    pumice_buffer_destroy(output.buffer);
    subject_destroy(subject);
    pumice_device_destroy(device);
    return 0;
}
