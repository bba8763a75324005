/* Timing each step of a run on the device. */
#include "pumice_program.h"

typedef struct timeline {
    uint64_t *ticks;
    uint32_t count;
    uint64_t valid_bits;
    double *seconds;
} timeline;

static pumice_status count_turn(pumice_program *program, const pumice_turn *turn, void *context) {
    (void)program;
    ((timeline *)context)->count += turn->step->kind != PUMICE_STEP_BARRIER;
    return PUMICE_OK;
}

static pumice_status add_turn(pumice_program *program, const pumice_turn *turn, void *context) {
    timeline *times = (timeline *)context;
    if (turn->step->kind == PUMICE_STEP_BARRIER) return PUMICE_OK;
    uint64_t ticks = (times->ticks[times->count + 1] - times->ticks[times->count]) & times->valid_bits;
    times->count++;
    times->seconds[turn->step - program->tables->steps.items] +=
        (double)ticks * program->device->properties.limits.timestampPeriod * 1e-9;
    return PUMICE_OK;
}

static pumice_status profile(pumice_program *program, const pumice_argument *arguments, pumice_recording **recording,
                             timeline *times) {
    pumice_device *device = program->device;
    uint32_t bits = 0;
    pumice_compute_family(device, device->physical, device->family, &bits);
    if (!bits || (device->quirks & PUMICE_QUIRK_NO_TIMESTAMPS))
        return pumice_fail(PUMICE_ERROR_UNSUPPORTED, "%s has no timestamps, so its steps can't be timed.",
                           device->properties.deviceName);
    times->valid_bits = UINT64_MAX >> (64 - bits);
    PUMICE_TRY(pumice_check_inputs(program, arguments));
    PUMICE_TRY(pumice_check_storage(program, arguments));
    PUMICE_NEW(device, *recording, pumice_recording, 1);
    PUMICE_TRY(pumice_bind(program, arguments, *recording));
    pumice_walk(program, count_turn, times);
    uint32_t count = times->count + 1;
    PUMICE_NEW(device, times->ticks, uint64_t, count);
    PUMICE_TRY(pumice_record(program, *recording, count));
    PUMICE_TRY(pumice_replay(program, *recording, arguments));
    PUMICE_TRY(pumice_wait(device, device->submitted));
    VkResult result = device->vk.GetQueryPoolResults(device->handle, (*recording)->timestamps, 0, count,
                                                     count * sizeof(uint64_t), times->ticks, sizeof(uint64_t),
                                                     VK_QUERY_RESULT_64_BIT | VK_QUERY_RESULT_WAIT_BIT);
    PUMICE_TRY(pumice_vk(device, result, "read timestamps"));
    for (uint32_t i = 0; i < program->tables->steps.count; i++) times->seconds[i] = 0;
    times->count = 0;
    return pumice_walk(program, add_turn, times);
}

pumice_status pumice_program_profile(pumice_program *program, const pumice_argument *arguments, double *seconds) {
    if (!program) return pumice_null_argument(NULL, "handle");
    pumice_recording *recording = NULL;
    timeline times = {NULL, 0, 0, seconds};
    pumice_status status = profile(program, arguments, &recording, &times);
    pumice_recordings_destroy(program, &recording);
    pumice_release(program->device, times.ticks);
    return pumice_report(program->device, status);
}
