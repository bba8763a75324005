/* What differs between systems, other than files: where the Vulkan loader is, the process's number and a clock. */
#if !defined(_WIN32) && !defined(_POSIX_C_SOURCE)
#define _POSIX_C_SOURCE 200809L
#endif
#include "pumice_internal.h"

#ifdef _WIN32
#include <windows.h>

static void *open_library(const char *path) {
    wchar_t wide[PUMICE_WIDE_LENGTH];
    return pumice_widen(path, wide) ? (void *)LoadLibraryW(wide) : NULL;
}
static void *open_usual_loader(void) {
    return open_library("vulkan-1.dll");
}
const char *pumice_driver_advice(void) {
    return "Install the latest driver from your GPU's maker, which includes Vulkan.";
}

PFN_vkGetInstanceProcAddr pumice_loader_entry(void *loader) {
    return (PFN_vkGetInstanceProcAddr)(PFN_vkVoidFunction)GetProcAddress((HMODULE)loader, "vkGetInstanceProcAddr");
}

void pumice_close_loader(void *loader) {
    FreeLibrary((HMODULE)loader);
}
unsigned long pumice_process_id(void) {
    return GetCurrentProcessId();
}

double pumice_seconds(void) {
    LARGE_INTEGER ticks, frequency;
    QueryPerformanceCounter(&ticks);
    QueryPerformanceFrequency(&frequency);
    return (double)ticks.QuadPart / (double)frequency.QuadPart;
}

#else
#include <dlfcn.h>
#include <time.h>
#include <unistd.h>

static void *open_library(const char *path) {
    return dlopen(path, RTLD_NOW | RTLD_LOCAL);
}

#if defined(__APPLE__)
/* macOS searches neither Homebrew's folders nor MacPorts' by itself. MoltenVK can stand in for the loader. */
static void *open_usual_loader(void) {
    static const char *const names[] = {"libvulkan.1.dylib", "libMoltenVK.dylib"};
    static const char *const folders[] = {"", "/opt/homebrew/lib/", "/usr/local/lib/", "/opt/local/lib/"};
    const char *sdk = getenv("VULKAN_SDK");
    char path[PUMICE_PATH_BYTES];
    void *loader = NULL;
    for (size_t name = 0; !loader && name < PUMICE_COUNT(names); name++) {
        if (sdk && snprintf(path, sizeof path, "%s/lib/%s", sdk, names[name]) < PUMICE_PATH_BYTES)
            loader = open_library(path);
        for (size_t folder = 0; !loader && folder < PUMICE_COUNT(folders); folder++) {
            snprintf(path, sizeof path, "%s%s", folders[folder], names[name]);
            loader = open_library(path);
        }
    }
    return loader;
}

const char *pumice_driver_advice(void) {
    return "Install MoltenVK and the loader, with `brew install molten-vk vulkan-loader` or from the Vulkan SDK.";
}

#elif defined(__ANDROID__)
static void *open_usual_loader(void) {
    return open_library("libvulkan.so");
}

const char *pumice_driver_advice(void) {
    return "On Android, Vulkan comes with the system, and the device must support Vulkan 1.1.";
}

#else
/* The one that the application already uses, if any. Then, as in Python, the one from `pumice driver install`, which
 * finds its own software driver as well as the system's drivers. Then the system's. */
static void *open_usual_loader(void) {
    static const char *const names[] = {"libvulkan.so.1", "libvulkan.so"};
    void *loader = NULL;
#ifdef RTLD_NOLOAD
    loader = dlopen(names[0], RTLD_NOW | RTLD_LOCAL | RTLD_NOLOAD);
#endif
    char path[PUMICE_PATH_BYTES];
    if (!loader && (pumice_path_from(path, "XDG_DATA_HOME", "/pumice/driver/lib/libvulkan.so.1") ||
                    pumice_path_from(path, "HOME", "/.local/share/pumice/driver/lib/libvulkan.so.1")))
        loader = open_library(path);
    for (size_t i = 0; !loader && i < PUMICE_COUNT(names); i++) loader = open_library(names[i]);
    return loader;
}

const char *pumice_driver_advice(void) {
    return "Install your GPU's Vulkan driver. Without a GPU, `pumice driver install` fetches a software driver.";
}
#endif

PFN_vkGetInstanceProcAddr pumice_loader_entry(void *loader) {
    void *symbol = dlsym(loader, "vkGetInstanceProcAddr");
    PFN_vkGetInstanceProcAddr entry;
    memcpy(&entry, &symbol, sizeof entry); /* ISO C has no cast from data to a function */
    return entry;
}

void pumice_close_loader(void *loader) {
    dlclose(loader);
}
unsigned long pumice_process_id(void) {
    return (unsigned long)getpid();
}

double pumice_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}
#endif

void *pumice_open_loader(void) {
    char path[PUMICE_PATH_BYTES];
    return pumice_path_from(path, "PUMICE_VULKAN_LOADER", "") ? open_library(path) : open_usual_loader();
}
