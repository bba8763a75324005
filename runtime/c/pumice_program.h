/* What the runtime's files share about a loaded program. */
#ifndef PUMICE_PROGRAM_H
#define PUMICE_PROGRAM_H

#include "pumice_internal.h"

#ifdef __cplusplus
extern "C" {
#endif

#define PUMICE_MAX_EXTENT INT64_C(2130706432)
#define PUMICE_MAX_DEPTH 32
#define PUMICE_GRID_OFFSET_BYTES 12

typedef struct pumice_pipeline {
    VkDescriptorSetLayout set_layout;
    VkPipelineLayout layout;
    VkPipeline handle;
    int first_divisible_axis; /* its grid may be cut along this axis and the later ones */
} pumice_pipeline;

/* Where one of the program's buffers lies. Kernels see `inside`; the caller's data is at `outside`. */
typedef struct pumice_place {
    pumice_span inside, outside;
    bool is_copied; /* the two differ */
} pumice_place;

/* Command buffers to replay, for one set of sizes and buffers. */
typedef struct pumice_recording {
    struct pumice_recording *next;
    uint64_t *key;
    pumice_place *places; /* one for each buffer */
    pumice_span uniforms;
    bool writes_host_memory, reads_back;
    VkDescriptorPool descriptor_pool;
    VkDescriptorSet *sets; /* one for each step */
    VkCommandBuffer *submissions;
    uint32_t submission_count;
    uint64_t fullest; /* the most invocations in any submission */
    VkQueryPool timestamps; /* only for a profile */
} pumice_recording;

struct pumice_program {
    const pumice_tables *tables;
    pumice_device *device;
    pumice_pipeline *pipelines;
    pumice_pool constant_pool;
    pumice_span *constants;
    pumice_texture *textures; /* those that aren't constant have the extents of the latest recording */

    /* Runs are ordered and leave nothing behind, so all recordings share this memory. */
    pumice_pool scratch, staging, uniform_pool;
    bool textures_moved;
    uint64_t last_submission;
    pumice_recording *recordings; /* most recently used first */

    /* The most invocations in one submission: see pumice_budget.c. */
    uint64_t budget;
    int measurements_left;
    bool budget_changed;

    /* The call in hand: its values, followed by the bits of each argument. That decides every uniform. */
    int64_t *values;
    uint64_t *key;
    /* The same for the uniforms that the device will hold once submitted work has run. */
    int64_t *uploaded;
    bool has_uploaded;
};

/* One turn of a step other than a Repeat. Dispatches of an empty grid have none. */
typedef struct pumice_turn {
    const pumice_step *step;
    uint32_t uniform_offset;
    uint32_t counters[PUMICE_MAX_DEPTH];
} pumice_turn;

typedef pumice_status (*pumice_visitor)(pumice_program *program, const pumice_turn *turn, void *context);

/* pumice_values.c */
size_t pumice_state_length(const pumice_tables *tables);
int64_t pumice_size_given(const pumice_size *size, const pumice_argument *arguments);
bool pumice_evaluate(const pumice_tables *tables, const pumice_argument *arguments, int64_t *values);
uint64_t pumice_amount(const pumice_program *program, pumice_ref ref);
VkExtent3D pumice_image_extent(const pumice_program *program, const pumice_image *image);

/* pumice_arguments.c */
pumice_status pumice_check_inputs(pumice_program *program, const pumice_argument *arguments);
pumice_status pumice_check_storage(pumice_program *program, const pumice_argument *arguments);
void pumice_expected_layout(const pumice_program *program, const pumice_parameter *parameter, pumice_array *array);
bool pumice_arrays_overlap(const pumice_array *a, const pumice_array *b);

/* pumice_pipelines.c */
VkDescriptorType pumice_descriptor_type(pumice_binding_kind kind);
pumice_status pumice_pipelines_create(pumice_program *program, bool one_by_one);
void pumice_pipelines_destroy(pumice_program *program);

/* pumice_constants.c */
pumice_status pumice_upload_constants(pumice_program *program, const pumice_load_options *options);

/* pumice_steps.c */
pumice_status pumice_check_limits(pumice_program *program, uint64_t *uniform_bytes);
pumice_status pumice_walk(pumice_program *program, pumice_visitor visit, void *context);
pumice_status pumice_write_uniforms(pumice_program *program, pumice_span uniforms, VkCommandBuffer commands);

/* pumice_binding.c */
pumice_status pumice_bind(pumice_program *program, const pumice_argument *arguments, pumice_recording *recording);

/* pumice_budget.c */
void pumice_budget_start(pumice_program *program);
bool pumice_is_worth_measuring(const pumice_program *program, const pumice_recording *recording);
void pumice_budget_adjust(pumice_program *program, const pumice_recording *recording, double longest_seconds);

/* pumice_descriptors.c */
pumice_status pumice_describe(pumice_program *program, pumice_recording *recording);

/* pumice_recording.c */
pumice_status pumice_record(pumice_program *program, pumice_recording *recording, uint32_t timestamp_count);
void pumice_recordings_destroy(pumice_program *program, pumice_recording **first);

/* pumice_log.c */
void pumice_print_log(const pumice_tables *tables, const uint32_t *trap, uint64_t nbytes);

/* pumice_run.c */
size_t pumice_key_length(const pumice_tables *tables);
pumice_status pumice_replay(pumice_program *program, const pumice_recording *recording,
                            const pumice_argument *arguments);

#ifdef __cplusplus
}
#endif
#endif
