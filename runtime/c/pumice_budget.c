/* How much work goes into one submission, so that no driver's watchdog resets the device.
 *
 * With the quirk short_submissions, a program starts with a small budget, and its first long runs are timed to scale
 * it. pumice.runtime.execution.budget explains more.
 */
#include "pumice_program.h"

static uint64_t ceiling(const pumice_program *program) {
    return (uint64_t)PUMICE_MAX_INVOCATIONS_PER_UNIT * program->device->compute_units;
}

void pumice_budget_start(pumice_program *program) {
    bool is_measured = (program->device->quirks & PUMICE_QUIRK_SHORT_SUBMISSIONS) != 0;
    program->budget = is_measured ? PUMICE_MIN(PUMICE_FIRST_INVOCATIONS, ceiling(program)) : ceiling(program);
    program->measurements_left = is_measured ? PUMICE_MAX_MEASUREMENTS : 0;
}

bool pumice_is_worth_measuring(const pumice_program *program, const pumice_recording *recording) {
    /* A recording for a capacity does less work than it counts, so its time would mislead. */
    return program->measurements_left > 0 && !recording->is_for_capacity && 8 * recording->fullest >= program->budget;
}

void pumice_budget_adjust(pumice_program *program, const pumice_recording *recording, double longest_seconds) {
    double fitting = (double)recording->fullest * PUMICE_TARGET_SECONDS / PUMICE_MAX(longest_seconds, 1e-6);
    uint64_t most = PUMICE_MIN(PUMICE_MAX_GROWTH * program->budget, ceiling(program));
    uint64_t wanted = fitting < (double)most ? PUMICE_MAX((uint64_t)fitting, PUMICE_MIN_INVOCATIONS) : most;
    if (program->budget <= 2 * wanted && wanted < 2 * program->budget) {
        program->measurements_left = 0;
        return;
    }
    program->budget = wanted;
    program->measurements_left--;
    program->budget_changed = true;
}
