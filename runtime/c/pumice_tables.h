/* How generated code describes a program to the runtime. It mirrors pumice.runtime.format.parts, which gives the
 * meaning of each part. Applications don't use this header, and it may change in any version. */
#ifndef PUMICE_TABLES_H
#define PUMICE_TABLES_H

#include "pumice.h"

#ifdef __cplusplus
extern "C" {
#endif

#define PUMICE_MODULE_TABLES_VERSION 1
#define PUMICE_NONE UINT32_MAX

/* A position in pumice_tables.values. */
typedef uint32_t pumice_ref;

typedef enum pumice_op {
    PUMICE_OP_CONST,
    PUMICE_OP_SIZE,
    PUMICE_OP_PARAM,
    PUMICE_OP_ADD,
    PUMICE_OP_MUL,
    PUMICE_OP_DIV,
    PUMICE_OP_MOD,
    PUMICE_OP_MIN,
    PUMICE_OP_MAX,
    PUMICE_OP_LT,
    PUMICE_OP_EQ,
    PUMICE_OP_SELECT,
    PUMICE_OP_FADD,
    PUMICE_OP_FMUL,
    PUMICE_OP_FDIV,
    PUMICE_OP_FMIN,
    PUMICE_OP_FMAX,
    PUMICE_OP_FFLOOR,
    PUMICE_OP_FRINT,
    PUMICE_OP_FLOAT,
    PUMICE_OP_INT
} pumice_op;

typedef struct pumice_value {
    pumice_op op;
    int64_t operands[3];
} pumice_value;

/* One argument of NAME_run: the inputs, the sizes that no input gives, then the outputs that update no input. */
typedef struct pumice_parameter {
    const char *subject; /* how messages name it */
    pumice_dtype dtype;
    uint32_t buffer; /* PUMICE_NONE for a number */
    int rank;
    const pumice_ref *shape;
    bool is_input, is_output;
} pumice_parameter;

/* A size whose `axis` is one of these is an array's stride on an axis, or its offset into the bound range. */
#define PUMICE_STRIDE_OF(axis) (PUMICE_MAX_RANK + (axis))
#define PUMICE_OFFSET_OF (2 * PUMICE_MAX_RANK)

typedef struct pumice_size {
    const char *name;
    uint32_t parameter, axis; /* no axis if the parameter is the size itself */
    int64_t multiple_of, max;
} pumice_size;

typedef struct pumice_check {
    pumice_ref condition;
    const char *message;
    const pumice_ref *details;
    uint32_t detail_count;
} pumice_check;

typedef enum pumice_range_kind {
    PUMICE_RANGE_ARGUMENT,
    PUMICE_RANGE_CONSTANT,
    PUMICE_RANGE_TEMPORARY,
    PUMICE_RANGE_TRAP,
    PUMICE_RANGE_STATE
} pumice_range_kind;

/* One of Program.buffers. */
typedef struct pumice_range {
    const char *name;
    pumice_range_kind kind;
    pumice_ref nbytes;
    uint32_t source;
    pumice_ref offset; /* or PUMICE_NONE */
    bool is_bound;     /* to some kernel */
} pumice_range;

typedef struct pumice_image {
    const char *name;
    pumice_dtype dtype;
    uint32_t rank;
    pumice_ref extent[3];
    uint32_t constant; /* or PUMICE_NONE */
} pumice_image;

/* Some bytes of the weights. */
typedef struct pumice_blob {
    uint64_t offset, nbytes;
    uint32_t checksum;
} pumice_blob;

typedef enum pumice_binding_kind {
    PUMICE_BINDING_BUFFER,
    PUMICE_BINDING_SAMPLED_IMAGE,
    PUMICE_BINDING_STORAGE_IMAGE,
    PUMICE_BINDING_UNIFORMS
} pumice_binding_kind;

typedef struct pumice_kernel {
    const char *name;
    const uint32_t *words;
    uint32_t word_count, invocations;
    const pumice_binding_kind *bindings;
    uint32_t binding_count, uniform_words, subgroup_size;
    bool offset_grid;
} pumice_kernel;

typedef enum pumice_uniform_kind {
    PUMICE_UNIFORM_VALUE,
    PUMICE_UNIFORM_PARAM,
    PUMICE_UNIFORM_PARAM_HIGH,
    PUMICE_UNIFORM_COUNTER
} pumice_uniform_kind;

typedef struct pumice_uniform {
    pumice_uniform_kind kind;
    uint32_t index;
} pumice_uniform;

typedef enum pumice_step_kind {
    PUMICE_STEP_DISPATCH, /* refs: the grid, then the work or PUMICE_NONE. resources: one for each binding */
    PUMICE_STEP_COPY,     /* refs: source offset, destination offset, bytes. resources: source, destination */
    PUMICE_STEP_BARRIER,
    PUMICE_STEP_REPEAT /* refs: the count */
} pumice_step_kind;

typedef struct pumice_step {
    pumice_step_kind kind;
    const char *name;
    uint32_t kernel;
    uint32_t body_length; /* a Repeat's body is this many of the steps that follow it */
    pumice_ref refs[4];
    const uint32_t *resources;
    const pumice_uniform *uniforms;
    uint32_t uniform_count;
} pumice_step;

typedef enum pumice_need_kind {
    /* For these, the first amount must be within the device's limit. */
    PUMICE_NEED_INVOCATIONS,
    PUMICE_NEED_WORKGROUP_X,
    PUMICE_NEED_WORKGROUP_Y,
    PUMICE_NEED_WORKGROUP_Z,
    PUMICE_NEED_SUBGROUPS,
    PUMICE_NEED_SHARED_BYTES,
    PUMICE_NEED_STORAGE_BUFFERS,
    PUMICE_NEED_SAMPLED_IMAGES,
    PUMICE_NEED_STORAGE_IMAGES,
    PUMICE_NEED_BUFFER_BYTES,
    PUMICE_NEED_IMAGE_2D,
    PUMICE_NEED_IMAGE_3D,
    PUMICE_LIMIT_COUNT,

    PUMICE_NEED_VERSION, /* major, minor */
    PUMICE_NEED_FEATURE,
    PUMICE_NEED_LONG_LOOPS,
    PUMICE_NEED_SUBGROUP_SIZE,
    PUMICE_NEED_MATRIX /* rows, columns, depth, then the dtypes of operands and accumulator */
} pumice_need_kind;

/* Something that the program needs of a device, whatever the sizes of a call. */
typedef struct pumice_need {
    pumice_need_kind kind;
    uint64_t amounts[5];
    const char *feature;
    const char *text;
} pumice_need;

#define PUMICE_LIST(type)  \
    struct {               \
        const type *items; \
        uint32_t count;    \
    }

/* One entry of a module, for one target. A lone pipeline is a module of one entry. */
typedef struct pumice_entry {
    const char *name;
    const char *kernel_digest; /* names the pipeline cache */
    PUMICE_LIST(pumice_parameter) parameters;
    PUMICE_LIST(pumice_ref *const) strides; /* none, or for each parameter its declared strides or NULL */
    PUMICE_LIST(pumice_size) sizes;
    PUMICE_LIST(pumice_value) values;
    PUMICE_LIST(pumice_ref) structural; /* the varying values that shape a run's commands */
    PUMICE_LIST(pumice_check) checks;
    PUMICE_LIST(pumice_range) buffers;
    PUMICE_LIST(pumice_ref) arenas;
    PUMICE_LIST(pumice_image) images;
    PUMICE_LIST(pumice_blob) constants; /* entries and variants that share a constant list the same blob */
    PUMICE_LIST(pumice_kernel) kernels;
    PUMICE_LIST(pumice_step) steps;
    PUMICE_LIST(char *const) traps;
    PUMICE_LIST(char *const) prints; /* the templates of the lines that kernels log */
} pumice_entry;

typedef struct pumice_variant {
    const char *target;
    PUMICE_LIST(pumice_need) needs;
    PUMICE_LIST(pumice_entry) entries;
} pumice_variant;

typedef struct pumice_state {
    const char *name;
    pumice_dtype dtype;
    int rank;
    int64_t shape[PUMICE_MAX_RANK];
    /* It starts as the bytes of `initial`, repeated to fill it. If there are none, every 32 bits start as `word`. */
    pumice_blob initial;
    uint32_t word;
} pumice_state;

typedef struct pumice_module_tables {
    const char *name;
    const char *weights_file; /* NULL if the weights are embedded */
    const uint32_t *weights;
    uint64_t weights_nbytes;
    PUMICE_LIST(pumice_state) states;
    PUMICE_LIST(pumice_variant) variants;
} pumice_module_tables;

/* One for each parameter. An integer is extended to 64 bits by its own signedness; a float is its bits. */
typedef struct pumice_argument {
    const pumice_array *array;
    uint64_t bits;
} pumice_argument;

uint64_t pumice_f32_bits(float number);
uint64_t pumice_f64_bits(double number);

/* The functions behind those of a generated header. */
typedef struct pumice_handle pumice_handle;

pumice_status pumice_handle_create(const pumice_module_tables *tables, pumice_device *device,
                                   const pumice_load_options *options, pumice_handle **handle);
pumice_status pumice_handle_create_with(const pumice_module_tables *tables, pumice_device *device,
                                        const pumice_create_options *options, pumice_handle **handle);
pumice_status pumice_handle_create_instance(pumice_handle *original, pumice_handle **handle);
const char *pumice_handle_target(const pumice_handle *handle);
void pumice_handle_destroy(pumice_handle *handle);

pumice_status pumice_handle_reset(pumice_handle *handle, const char *name);
pumice_status pumice_handle_state_shape(pumice_handle *handle, const char *name, pumice_array *array);
pumice_status pumice_handle_state_read(pumice_handle *handle, const char *name, const pumice_array *array);
pumice_status pumice_handle_state_write(pumice_handle *handle, const char *name, const pumice_array *array);

/* Unless `views` is NULL, it too has one for each parameter, and takes the place of the arguments' arrays. */
pumice_status pumice_entry_run(pumice_handle *handle, uint32_t entry, const pumice_argument *arguments,
                               const pumice_view *const *views);
pumice_status pumice_entry_record(pumice_handle *handle, uint32_t entry, const pumice_argument *arguments,
                                  const pumice_view *const *views, pumice_frame *frame,
                                  struct VkCommandBuffer_T *commands);
/* Sets the dtype, rank and shape of each argument that is only an output. */
pumice_status pumice_entry_shapes(pumice_handle *handle, uint32_t entry, const pumice_argument *arguments);
/* Runs once with the steps kept apart, and gives the device seconds of each, summed over its turns. */
pumice_status pumice_entry_profile(pumice_handle *handle, uint32_t entry, const pumice_argument *arguments,
                                   double *seconds);

/* ---- What the code that Pumice 0.1.0 generated needs: see pumice_compatibility.c ---- */

#define PUMICE_TABLES_VERSION 1

typedef struct pumice_tables {
    const char *name, *kernel_digest, *weights_file;
    const uint32_t *weights;
    uint64_t weights_nbytes;
    PUMICE_LIST(pumice_need) needs;
    PUMICE_LIST(pumice_parameter) parameters;
    PUMICE_LIST(pumice_size) sizes;
    PUMICE_LIST(pumice_value) values;
    PUMICE_LIST(pumice_ref) structural;
    PUMICE_LIST(pumice_check) checks;
    PUMICE_LIST(pumice_range) buffers;
    PUMICE_LIST(pumice_ref) arenas;
    PUMICE_LIST(pumice_image) images;
    PUMICE_LIST(pumice_blob) constants;
    PUMICE_LIST(pumice_kernel) kernels;
    PUMICE_LIST(pumice_step) steps;
    PUMICE_LIST(char *const) traps;
} pumice_tables;

typedef struct pumice_program pumice_program;

pumice_status pumice_program_create(const pumice_tables *tables, pumice_device *device,
                                    const pumice_load_options *options, pumice_program **program);
pumice_status pumice_program_shapes(pumice_program *program, const pumice_argument *arguments);
pumice_status pumice_program_run(pumice_program *program, const pumice_argument *arguments);
pumice_status pumice_program_profile(pumice_program *program, const pumice_argument *arguments, double *seconds);
void pumice_program_destroy(pumice_program *program);

#ifdef __cplusplus
}
#endif
#endif
