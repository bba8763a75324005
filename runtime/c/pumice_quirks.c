/* Driver workarounds: the table of pumice.runtime.quirks. PUMICE_QUIRKS=a,b forces any on. */
#include "pumice_internal.h"

static const struct {
    const char *name;
    uint32_t flag;
    uint32_t vendor;   /* whose drivers need it, if any */
    uint32_t fixed_in; /* the first driverVersion that doesn't, if any */
} quirks[] = {
    {"serial_prepack", PUMICE_QUIRK_SERIAL_PREPACK, 0x1010, 0},
    {"short_loops", PUMICE_QUIRK_SHORT_LOOPS, 0x10005, 0x6801000},
    {"hidden_fragments", 0, 0, 0}, /* it changes only what the compiler emits */
    {"staged_transfers", PUMICE_QUIRK_STAGED_TRANSFERS, 0, 0},
};

static pumice_status force(pumice_device *device, const char *name, size_t length) {
    for (size_t i = 0; i < PUMICE_COUNT(quirks); i++) {
        if (strlen(quirks[i].name) == length && memcmp(quirks[i].name, name, length) == 0) {
            device->quirks |= quirks[i].flag;
            return PUMICE_OK;
        }
    }
    pumice_fail(PUMICE_ERROR_DEVICE, "PUMICE_QUIRKS names %.*s. The quirks are", (int)length, name);
    for (size_t i = 0; i < PUMICE_COUNT(quirks); i++)
        pumice_append(" %s%s", quirks[i].name, i + 1 < PUMICE_COUNT(quirks) ? "," : ".");
    return PUMICE_ERROR_DEVICE;
}

pumice_status pumice_find_quirks(pumice_device *device) {
    for (size_t i = 0; i < PUMICE_COUNT(quirks); i++)
        if (quirks[i].vendor && quirks[i].vendor == device->properties.vendorID &&
            (!quirks[i].fixed_in || device->properties.driverVersion < quirks[i].fixed_in))
            device->quirks |= quirks[i].flag;
    const char *forced = getenv("PUMICE_QUIRKS");
    while (forced && *(forced += strspn(forced, ", \t"))) {
        size_t length = strcspn(forced, ", \t");
        PUMICE_TRY(force(device, forced, length));
        forced += length;
    }
    return PUMICE_OK;
}
