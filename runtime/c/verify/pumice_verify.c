/* Replays a bundle's examples, as `pumice verify` does, on a device without Python. */
#include "../pumice_program.h"

#include <math.h>

#include "pumice_verify.h"

#define PROFILE_RUNS 5

typedef struct session {
    const pumice_module_tables *tables;
    pumice_device *device;
    pumice_handle *handle;
    FILE *file;
    uint32_t most_parameters;
    pumice_array *arrays; /* these two have room for the parameters of any entry */
    pumice_argument *arguments;
    pumice_array state;
    unsigned char *expected;
    double *seconds;
    bool matches;
} session;

static const pumice_entry *entry_of(const session *s, const pumice_example *example) {
    return &s->handle->module->programs[example->entry].entry;
}

static double from_half(uint64_t bits) {
    int exponent = (int)(bits >> 10 & 31);
    double fraction = (double)(bits & 1023);
    double size = exponent ? (1024 + fraction) * (double)(1u << exponent) / 33554432 : fraction / 16777216;
    if (exponent == 31) size = (bits & 1023) ? NAN : INFINITY;
    return bits >> 15 ? -size : size;
}

static double to_float(pumice_dtype dtype, uint64_t bits) {
    uint32_t word = (uint32_t)(dtype == PUMICE_BF16 ? bits << 16 : bits);
    float narrow;
    double wide;
    memcpy(&narrow, &word, sizeof narrow);
    memcpy(&wide, &bits, sizeof wide);
    return dtype == PUMICE_F64 ? wide : dtype == PUMICE_F16 ? from_half(bits) : narrow;
}

/* Returns whether one element is close enough, and gives its distance. */
static bool compare(pumice_dtype dtype, uint64_t got, uint64_t wanted, const pumice_example *example, double *error) {
    if (dtype < PUMICE_F16) {
        /* Flipping the sign bit keeps the order and the distances of signed integers. */
        uint64_t sign =
            dtype >= PUMICE_I8 && dtype <= PUMICE_I64 ? UINT64_C(1) << (8 * pumice_dtype_bytes(dtype) - 1) : 0;
        *error = (double)(PUMICE_MAX(got ^ sign, wanted ^ sign) - PUMICE_MIN(got ^ sign, wanted ^ sign));
        return *error <= example->atol;
    }
    double a = to_float(dtype, got), b = to_float(dtype, wanted);
    *error = 0;
    if (a == b || (a != a && b != b)) return true;
    bool both_finite = a - a == 0 && b - b == 0;
    *error = both_finite ? PUMICE_MAX(a - b, b - a) : INFINITY;
    return both_finite && *error <= example->atol + example->rtol * PUMICE_MAX(b, -b);
}

static pumice_status read_blob(session *s, const pumice_blob *blob, void *data) {
    size_t nbytes = (size_t)blob->nbytes;
    if (pumice_seek(s->file, blob->offset) && fread(data, 1, nbytes, s->file) == nbytes &&
        pumice_checksum(0, data, nbytes) == blob->checksum)
        return PUMICE_OK;
    return pumice_fail(
        PUMICE_ERROR_FORMAT,
        "The examples are damaged, or come from another build. Use the file that was written with this runner.");
}

static pumice_status load_arguments(session *s, const pumice_example *example) {
    for (uint32_t i = 0; i < entry_of(s, example)->parameters.count; i++) {
        const pumice_parameter *parameter = &entry_of(s, example)->parameters.items[i];
        const pumice_example_argument *source = &example->arguments[i];
        s->arguments[i].bits = source->bits;
        s->arguments[i].array = NULL;
        if (parameter->buffer == PUMICE_NONE) continue;
        pumice_release(s->device, s->arrays[i].host);
        s->arrays[i] = pumice_host_array(NULL, parameter->dtype, parameter->rank, source->shape);
        s->arguments[i].array = &s->arrays[i];
        PUMICE_NEW(s->device, s->arrays[i].host, unsigned char, pumice_array_nbytes(&s->arrays[i]));
        if (parameter->is_input) PUMICE_TRY(read_blob(s, &source->given, s->arrays[i].host));
    }
    return PUMICE_OK;
}

static pumice_status read_state(session *s, const char *name) {
    pumice_release(s->device, s->state.host);
    s->state.host = NULL;
    PUMICE_TRY(pumice_handle_state_shape(s->handle, name, &s->state));
    PUMICE_NEW(s->device, s->state.host, unsigned char, pumice_array_nbytes(&s->state));
    return pumice_handle_state_read(s->handle, name, &s->state);
}

static pumice_status check_output(session *s, const pumice_example *example, size_t number, uint32_t position) {
    const pumice_example_argument *source = &example->arguments[position];
    if (source->state) PUMICE_TRY(read_state(s, source->state));
    const pumice_array *array = source->state ? &s->state : &s->arrays[position];
    pumice_release(s->device, s->expected);
    PUMICE_NEW(s->device, s->expected, unsigned char, source->expected.nbytes);
    PUMICE_TRY(read_blob(s, &source->expected, s->expected));
    /* The real and imaginary parts of a complex value count as elements of their own. */
    pumice_dtype dtype = array->dtype == PUMICE_C64 ? PUMICE_F32 : array->dtype;
    size_t item_bytes = pumice_dtype_bytes(dtype), count = (size_t)source->expected.nbytes / item_bytes, wrong = 0;
    double worst = 0;
    for (size_t i = 0; i < count; i++) {
        uint64_t got = 0, wanted = 0;
        double error;
        memcpy(&got, (const unsigned char *)array->host + i * item_bytes, item_bytes);
        memcpy(&wanted, s->expected + i * item_bytes, item_bytes);
        wrong += !compare(dtype, got, wanted, example, &error);
        worst = PUMICE_MAX(worst, error);
    }
    printf("example %zu, %s: %s, largest error %.3g, %zu of %zu wrong\n", number, source->name,
           wrong ? "MISMATCH" : "ok", worst, wrong, count);
    s->matches &= !wrong;
    return PUMICE_OK;
}

static double median(const double *first, size_t stride) {
    double sorted[PROFILE_RUNS];
    for (size_t run = 0; run < PROFILE_RUNS; run++) {
        size_t place = run;
        for (; place && sorted[place - 1] > first[run * stride]; place--) sorted[place] = sorted[place - 1];
        sorted[place] = first[run * stride];
    }
    return sorted[PROFILE_RUNS / 2];
}

static pumice_status print_profile(session *s, const pumice_example *example) {
    const pumice_entry *entry = entry_of(s, example);
    size_t count = entry->steps.count;
    PUMICE_NEW(s->device, s->seconds, double, PROFILE_RUNS *count);
    for (size_t run = 0; run < PROFILE_RUNS; run++) {
        PUMICE_TRY(load_arguments(s, example)); /* a run may update them */
        PUMICE_TRY(pumice_handle_reset(s->handle, NULL));
        pumice_status status = pumice_entry_profile(s->handle, example->entry, s->arguments, s->seconds + run * count);
        if (status != PUMICE_ERROR_UNSUPPORTED) PUMICE_TRY(status);
        if (status) {
            puts(pumice_error_message());
            return PUMICE_OK;
        }
    }
    double total = 0;
    printf("\n%s on %s\n%12s  step\n", entry->name, pumice_device_name(s->device), "time (us)");
    for (size_t i = 0; i < count; i++) {
        double seconds = median(s->seconds + i, count);
        if (entry->steps.items[i].name) printf("%12.1f  %s\n", seconds * 1e6, entry->steps.items[i].name);
        total += seconds;
    }
    printf("%12.1f  total\n", total * 1e6);
    return PUMICE_OK;
}

static pumice_status open_session(session *s, const char *folder, const char *examples_file) {
    char path[4 * PUMICE_PATH_BYTES];
    snprintf(path, sizeof path, "%s/%s", folder, examples_file);
    s->file = pumice_open_file(path, false);
    if (!s->file)
        return pumice_fail(PUMICE_ERROR_FORMAT, "%s can't be read. Give the folder that holds it as the argument.",
                           path);
    snprintf(path, sizeof path, "%s/%s", folder, s->tables->weights_file ? s->tables->weights_file : "");
    pumice_load_options options;
    memset(&options, 0, sizeof options);
    options.weights_path = path;
    PUMICE_TRY(pumice_device_create(NULL, &s->device));
    PUMICE_TRY(pumice_handle_create(s->tables, s->device, &options, &s->handle));
    const pumice_module *module = s->handle->module;
    for (uint32_t i = 0; i < module->program_count; i++)
        s->most_parameters = PUMICE_MAX(s->most_parameters, module->programs[i].entry.parameters.count);
    PUMICE_NEW(s->device, s->arrays, pumice_array, s->most_parameters);
    PUMICE_NEW(s->device, s->arguments, pumice_argument, s->most_parameters);
    return PUMICE_OK;
}

static pumice_status replay(session *s, const pumice_example *examples, size_t count) {
    for (size_t number = 0; number < count; number++) {
        PUMICE_TRY(load_arguments(s, &examples[number]));
        PUMICE_TRY(pumice_entry_run(s->handle, examples[number].entry, s->arguments, NULL));
        for (uint32_t i = 0; i < examples[number].count; i++)
            if (examples[number].arguments[i].name) PUMICE_TRY(check_output(s, &examples[number], number, i));
    }
    return print_profile(s, &examples[0]);
}

int pumice_verify_main(int argc, char **argv, const pumice_module_tables *tables, const char *examples_file,
                       const pumice_example *examples, size_t count) {
    if (argc > 2 || (argc == 2 && argv[1][0] == '-')) {
        fprintf(stderr, "Usage: %s [FOLDER]\nReplays FOLDER/%s. PUMICE_DEVICE picks the device.\n", argv[0],
                examples_file);
        return 2;
    }
    session s;
    memset(&s, 0, sizeof s);
    s.tables = tables;
    s.matches = true;
    pumice_status status = open_session(&s, argc == 2 ? argv[1] : ".", examples_file);
    if (!status) status = replay(&s, examples, count);
    if (status) fprintf(stderr, "%s\n", pumice_error_message());
    for (uint32_t i = 0; s.arrays && i < s.most_parameters; i++) pumice_release(s.device, s.arrays[i].host);
    pumice_release(s.device, s.arrays);
    pumice_release(s.device, s.arguments);
    pumice_release(s.device, s.state.host);
    pumice_release(s.device, s.expected);
    pumice_release(s.device, s.seconds);
    pumice_handle_destroy(s.handle);
    pumice_device_destroy(s.device);
    if (s.file) fclose(s.file);
    return status ? 2 : !s.matches;
}
