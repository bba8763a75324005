/* What a generated runner needs to replay a bundle's examples. It may change in any version. */
#ifndef PUMICE_VERIFY_H
#define PUMICE_VERIFY_H

#include "../pumice_tables.h"

#ifdef __cplusplus
extern "C" {
#endif

/* One argument of an example. The blobs lie in the examples file. */
typedef struct pumice_example_argument {
    const char *name; /* of the output to compare, if any */
    uint64_t bits;
    int64_t shape[PUMICE_MAX_RANK];
    pumice_blob given, expected;
    const char *state; /* if the output is a state */
} pumice_example_argument;

typedef struct pumice_example {
    uint32_t entry;
    const pumice_example_argument *arguments; /* one for each parameter, then one for each state to compare */
    uint32_t count;
    double rtol, atol;
} pumice_example;

/* Prints errors and a profile. Returns 0 if every output matches, 1 if one doesn't, and 2 after an error. */
int pumice_verify_main(int argc, char **argv, const pumice_module_tables *tables, const char *examples_file,
                       const pumice_example *examples, size_t count);

#ifdef __cplusplus
}
#endif
#endif
