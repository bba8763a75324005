/* Driver workarounds, which pumice.runtime.quirks explains. PUMICE_QUIRKS=a,-b forces `a` on and `b` off. */
#include "pumice_internal.h"

/* These are in the order of their bits. */
static const struct {
    const char *name;
    uint32_t hidden_features;
} quirks[] = {PUMICE_QUIRK_ROWS};

/* A zero matches any driver. */
static const struct {
    uint32_t quirk, vendor_id, driver_id, fixed_in, trait;
} patterns[] = {PUMICE_DRIVER_PATTERN_ROWS};

static pumice_status force(pumice_device *device, const char *name, size_t length, bool on) {
    for (size_t i = 0; i < PUMICE_COUNT(quirks); i++) {
        if (strlen(quirks[i].name) == length && memcmp(quirks[i].name, name, length) == 0) {
            device->quirks = on ? device->quirks | 1u << i : device->quirks & ~(1u << i);
            return PUMICE_OK;
        }
    }
    pumice_fail(PUMICE_ERROR_DEVICE, "PUMICE_QUIRKS names %.*s. The quirks are", (int)length, name);
    for (size_t i = 0; i < PUMICE_COUNT(quirks); i++)
        pumice_append(" %s%s", quirks[i].name, i + 1 < PUMICE_COUNT(quirks) ? "," : ".");
    return PUMICE_ERROR_DEVICE;
}

/* Sets the device's quirks, and takes away the features that they hide. */
pumice_status pumice_find_quirks(pumice_device *device, uint32_t driver_id, uint32_t traits) {
    for (size_t i = 0; i < PUMICE_COUNT(patterns); i++)
        if ((!patterns[i].vendor_id || patterns[i].vendor_id == device->properties.vendorID) &&
            (!patterns[i].driver_id || patterns[i].driver_id == driver_id) &&
            (!patterns[i].fixed_in || device->properties.driverVersion < patterns[i].fixed_in) &&
            (!patterns[i].trait || (patterns[i].trait & traits)))
            device->quirks |= patterns[i].quirk;
    const char *forced = getenv("PUMICE_QUIRKS");
    while (forced && *(forced += strspn(forced, ", \t"))) {
        bool on = *forced != '-';
        if (!on) forced++;
        size_t length = strcspn(forced, ", \t");
        PUMICE_TRY(force(device, forced, length, on));
        forced += length;
    }
    for (size_t i = 0; i < PUMICE_COUNT(quirks); i++)
        if (device->quirks >> i & 1) device->features &= ~quirks[i].hidden_features;
    return PUMICE_OK;
}
