/* What the runtime's files share about a loaded module, its entries and their calls. */
#ifndef PUMICE_PROGRAM_H
#define PUMICE_PROGRAM_H

#include "pumice_internal.h"

#ifdef __cplusplus
extern "C" {
#endif

#define PUMICE_MAX_EXTENT INT64_C(2130706432)
#define PUMICE_MAX_DEPTH 32
#define PUMICE_GRID_BYTES 12
#define PUMICE_LONGEST_BLOCK 16

typedef struct pumice_module pumice_module;

typedef struct pumice_pipeline {
    VkDescriptorSetLayout set_layout;
    VkPipelineLayout layout;
    VkPipeline handle;
    int first_divisible_axis; /* its grid may be cut along this axis and the later ones */
} pumice_pipeline;

/* How kernels reach an argument. For the last two they use a stand-in, which is copied before or after the run. */
typedef enum pumice_route {
    PUMICE_ROUTE_NUMBER,
    PUMICE_ROUTE_IN_PLACE,
    PUMICE_ROUTE_HOST_COPY,
    PUMICE_ROUTE_DEVICE_COPY
} pumice_route;

/* One argument of the call in hand. */
typedef struct pumice_operand {
    pumice_view view;
    uint64_t bits;
    pumice_route route;
    /* What kernels see: the strides, the elements before the first one, and the bytes up to the end of the last. */
    int64_t strides[PUMICE_MAX_RANK], lead;
    uint64_t nbytes;
} pumice_operand;

/* Where one of the program's buffers lies. Kernels see `inside`, and the host sees `outside`, if it needs to. */
typedef struct pumice_place {
    pumice_span inside, outside;
    bool is_staged; /* the two differ */
} pumice_place;

/* The memory, descriptors and commands of a run. It is replayed by later calls, unless it belongs to a frame. */
/* A command buffer of a recording. For a capacity, they are grouped in sections: see pumice_capacity.c. */
typedef struct pumice_submission {
    VkCommandBuffer commands;
    const pumice_step *step; /* the copy or the loop that its section is for, if any */
    uint32_t turns;          /* that its section runs, or 0 if it continues a section */
} pumice_submission;

typedef struct pumice_recording {
    struct pumice_recording *next;
    pumice_program *program;
    pumice_handle *handle; /* set only in a frame, which keeps it alive */
    pumice_frame *frame;
    uint64_t *key;
    int64_t *values;          /* those that its memory and commands were made for */
    bool is_for_capacity;     /* it also serves smaller values: see pumice_capacity.c */
    uint32_t repeats;         /* the calls in a row that it has served with the same values */
    pumice_place *places;     /* one for each buffer */
    pumice_texture *textures; /* one for each image, all borrowed */
    pumice_span uniforms;
    uint64_t grids_offset; /* for a capacity, where each step's grid lies among the uniforms */
    uint32_t *words;       /* the host's copy of the uniforms */
    bool writes_host_memory, reads_back;
    bool sets_event; /* it has one submission, which ends with pumice_set_event */
    VkDescriptorPool descriptor_pool;
    VkDescriptorSet *sets; /* one for each step */
    pumice_submission *submissions;
    uint32_t submission_count;
    uint64_t fullest;       /* the most invocations in any submission */
    VkQueryPool timestamps; /* only for a profile */
} pumice_recording;

/* One entry, loaded. */
struct pumice_program {
    pumice_entry entry;
    pumice_module *module;
    pumice_device *device;
    pumice_pipeline *pipelines;
    pumice_span *constants;
    pumice_texture *textures; /* those that aren't constant are large enough for every recording */
    pumice_pool uniform_pool;
    pumice_recording *recordings; /* most recently used first */
    bool textures_moved;

    /* The most invocations in one submission: see pumice_budget.c. */
    uint64_t budget;
    int measurements_left;
    bool budget_changed;

    /* The call in hand. */
    pumice_handle *handle;
    pumice_operand *operands;
    int64_t *stride_sizes; /* for each size that is a stride; negative until it is known */
    int64_t *values;
    uint64_t *key;
    /* Whose uniforms the device will hold once submitted work has run, if any, and for which numbers. */
    const pumice_recording *uploaded_for;
    int64_t *uploaded;
};

/* All that the instances of a module share. */
struct pumice_module {
    pumice_device *device;
    size_t handle_count;
    pumice_module_tables tables; /* its variants are read only while it loads */
    const char *target;
    pumice_program *programs;
    uint32_t program_count;
    pumice_pool constant_pool;
    pumice_span *initial_states;
    /* Runs are ordered and leave nothing behind, so the recordings of every entry share this memory. */
    pumice_pool scratch, staging;
    uint64_t last_submission;
};

/* An instance of a module. */
struct pumice_handle {
    pumice_module *module;
    size_t references;
    uint64_t serial;
    pumice_pool state_pool;
    pumice_span *states;
};

typedef struct pumice_frame_texture {
    struct pumice_frame_texture *next;
    pumice_texture texture;
    pumice_dtype dtype;
    uint32_t rank;
    uint64_t last_call; /* the latest to use it since the frame's reset, or 0 */
} pumice_frame_texture;

struct pumice_frame {
    pumice_device *device;
    pumice_recording *recordings; /* in order */
    uint64_t calls;
    /* The recordings run one after another, so they share the scratch memory and the textures, but not the staging. */
    pumice_pool scratch, staging;
    pumice_frame_texture *textures;
};

/* One turn of a step. Direct dispatches of an empty grid have none. A Repeat has one only if it is recorded in blocks:
 * before each block, and after the last. */
typedef struct pumice_turn {
    const pumice_step *step;
    uint32_t uniform_offset;
    uint32_t block_turns; /* the turns of the block that it is in, or 0 */
    uint32_t depth;       /* how many loops it is in */
    uint32_t counters[PUMICE_MAX_DEPTH];
} pumice_turn;

typedef pumice_status (*pumice_visitor)(pumice_recording *recording, const pumice_turn *turn, void *context);

/* ---- Loading ---- */

/* pumice_program.c */
void pumice_handle_release(pumice_handle *handle);

/* pumice_constants.c */
pumice_status pumice_upload_constants(pumice_module *module, const pumice_create_options *options);

/* pumice_pipelines.c */
VkDescriptorType pumice_descriptor_type(pumice_binding_kind kind);
pumice_status pumice_pipelines_create(pumice_program *program, bool one_by_one);
void pumice_pipelines_destroy(pumice_program *program);

/* pumice_state.c */
pumice_status pumice_states_create(pumice_handle *handle);

/* ---- Checking a call ---- */

/* pumice_values.c */
size_t pumice_number_count(const pumice_entry *entry);
int64_t pumice_size_given(const pumice_program *program, const pumice_size *size);
bool pumice_derive(const pumice_entry *entry, int64_t *values);
bool pumice_evaluate(pumice_program *program);
uint64_t pumice_amount(const int64_t *values, pumice_ref ref);
VkExtent3D pumice_image_extent(const int64_t *values, const pumice_image *image);

/* pumice_arguments.c */
pumice_status pumice_accept_call(pumice_program *program, pumice_handle *handle, const pumice_argument *arguments,
                                 const pumice_view *const *views);

/* pumice_strides.c */
const pumice_ref *pumice_declared_strides(const pumice_entry *entry, uint32_t parameter);
void pumice_forget_strides(pumice_program *program);
void pumice_choose_strides(pumice_program *program);
pumice_status pumice_apply_strides(pumice_program *program, uint32_t parameter);

/* pumice_routes.c */
pumice_status pumice_choose_route(pumice_program *program, uint32_t parameter);
uint64_t pumice_bound_offset(const pumice_operand *operand);
bool pumice_has_device_copies(const pumice_program *program, bool inwards);
void pumice_copy_on_host(const pumice_recording *recording, bool inwards);
void pumice_copy_on_device(const pumice_recording *recording, VkCommandBuffer commands, bool inwards);

/* ---- Recording and running it ---- */

/* pumice_steps.c */
pumice_status pumice_check_limits(pumice_recording *recording, uint64_t *uniform_bytes);
pumice_status pumice_walk(pumice_recording *recording, pumice_visitor visit, void *context);
bool pumice_has_few_commands(const pumice_program *program);
void pumice_write_uniforms(pumice_recording *recording, VkCommandBuffer commands, uint32_t first_turn);

/* pumice_capacity.c */
bool pumice_serves_call(const pumice_recording *recording);
bool pumice_has_settled(pumice_recording *recording);
bool pumice_starts_section(const pumice_recording *recording, const pumice_step *step, uint32_t depth);
void pumice_choose_capacity(pumice_recording *recording, const pumice_recording *earlier);
bool pumice_is_indirect(const pumice_recording *recording, const pumice_step *step);
uint64_t pumice_grid_offset(const pumice_recording *recording, const pumice_step *step);

/* pumice_binding.c */
pumice_status pumice_bind(pumice_recording *recording);

/* pumice_descriptors.c */
pumice_status pumice_describe(pumice_recording *recording);

/* pumice_recording.c */
pumice_status pumice_recording_create(pumice_program *program, pumice_frame *frame, pumice_recording **recording);
bool pumice_is_one_piece(const pumice_recording *recording, const pumice_step *step);
uint64_t pumice_workgroup_weight(const pumice_program *program, const int64_t *values, const pumice_step *step);
void pumice_record_copy(const pumice_recording *recording, const pumice_step *step, const int64_t *values,
                        VkCommandBuffer commands);
pumice_status pumice_record(pumice_recording *recording, uint32_t timestamp_count);
void pumice_record_into(pumice_recording *recording, VkCommandBuffer commands);
void pumice_recordings_destroy(pumice_recording **first);

/* pumice_budget.c */
void pumice_budget_start(pumice_program *program);
bool pumice_is_worth_measuring(const pumice_program *program, const pumice_recording *recording);
void pumice_budget_adjust(pumice_program *program, const pumice_recording *recording, double longest_seconds);

/* pumice_run.c */
size_t pumice_key_length(const pumice_entry *entry);
pumice_status pumice_replay(pumice_recording *recording);
pumice_status pumice_check_traps(const pumice_recording *recording);

/* pumice_frame.c */
pumice_status pumice_frame_lend_texture(pumice_recording *recording, uint32_t image);

/* pumice_log.c */
void pumice_print_log(const pumice_entry *entry, const uint32_t *trap, uint64_t nbytes);

#ifdef __cplusplus
}
#endif
#endif
