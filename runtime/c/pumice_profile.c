/* Timing each step of a run on the device. */
#include "pumice_program.h"

typedef struct timeline {
    uint64_t *ticks;
    uint32_t count;
    uint64_t valid_bits;
    double *seconds;
} timeline;

static pumice_status count_turn(pumice_recording *recording, const pumice_turn *turn, void *context) {
    (void)recording;
    ((timeline *)context)->count += turn->step->kind != PUMICE_STEP_BARRIER;
    return PUMICE_OK;
}

static pumice_status add_turn(pumice_recording *recording, const pumice_turn *turn, void *context) {
    const pumice_program *program = recording->program;
    timeline *times = (timeline *)context;
    if (turn->step->kind == PUMICE_STEP_BARRIER) return PUMICE_OK;
    uint64_t ticks = (times->ticks[times->count + 1] - times->ticks[times->count]) & times->valid_bits;
    times->count++;
    times->seconds[turn->step - program->entry.steps.items] +=
        (double)ticks * program->device->properties.limits.timestampPeriod * 1e-9;
    return PUMICE_OK;
}

static pumice_status profile(pumice_program *program, pumice_recording **recording, timeline *times) {
    pumice_device *device = program->device;
    uint32_t bits = 0;
    pumice_compute_family(device, device->physical, device->family, &bits);
    if (!bits || (device->quirks & PUMICE_QUIRK_NO_TIMESTAMPS))
        return pumice_fail(PUMICE_ERROR_UNSUPPORTED, "%s has no timestamps, so its steps can't be timed.",
                           device->properties.deviceName);
    times->valid_bits = UINT64_MAX >> (64 - bits);
    PUMICE_TRY(pumice_recording_create(program, NULL, recording));
    PUMICE_TRY(pumice_bind(*recording));
    pumice_walk(*recording, count_turn, times);
    uint32_t count = times->count + 1;
    PUMICE_NEW(device, times->ticks, uint64_t, count);
    PUMICE_TRY(pumice_record(*recording, count));
    PUMICE_TRY(pumice_replay(*recording));
    PUMICE_TRY(pumice_wait(device, device->submitted));
    VkResult result = device->vk.GetQueryPoolResults(device->handle, (*recording)->timestamps, 0, count,
                                                     count * sizeof(uint64_t), times->ticks, sizeof(uint64_t),
                                                     VK_QUERY_RESULT_64_BIT | VK_QUERY_RESULT_WAIT_BIT);
    PUMICE_TRY(pumice_vk(device, result, "read timestamps"));
    for (uint32_t i = 0; i < program->entry.steps.count; i++) times->seconds[i] = 0;
    times->count = 0;
    return pumice_walk(*recording, add_turn, times);
}

pumice_status pumice_entry_profile(pumice_handle *handle, uint32_t entry, const pumice_argument *arguments,
                                   double *seconds) {
    if (!handle) return pumice_null_argument(NULL, "handle");
    pumice_program *program = &handle->module->programs[entry];
    pumice_recording *recording = NULL;
    timeline times = {NULL, 0, 0, seconds};
    pumice_status status = pumice_accept_call(program, handle, arguments, NULL);
    if (!status) status = profile(program, &recording, &times);
    pumice_recordings_destroy(&recording);
    pumice_release(program->device, times.ticks);
    return pumice_report(program->device, status);
}
