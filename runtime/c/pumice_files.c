/* Files, folders and their paths. Every path is UTF-8, on Windows too. */
#if !defined(_WIN32) && !defined(_POSIX_C_SOURCE)
#define _POSIX_C_SOURCE 200809L
#endif
#ifndef _FILE_OFFSET_BITS
#define _FILE_OFFSET_BITS 64
#endif
#include "pumice_internal.h"

#include <sys/stat.h>

/* A mapping must start at a multiple of the page size, or of 64 KiB on Windows. This is a multiple of all of them. */
#define MAPPING_ALIGNMENT 65536

#ifdef _WIN32
#include <direct.h>
#include <io.h>
#include <windows.h>

#define SEPARATORS "/\\"

/* Text that isn't valid UTF-8, as main's arguments may not be, is read in the system's code page. */
bool pumice_widen(const char *text, wchar_t wide[PUMICE_WIDE_LENGTH]) {
    return MultiByteToWideChar(CP_UTF8, MB_ERR_INVALID_CHARS, text, -1, wide, PUMICE_WIDE_LENGTH) ||
           MultiByteToWideChar(CP_ACP, 0, text, -1, wide, PUMICE_WIDE_LENGTH);
}

static bool read_variable(const char *name, char value[PUMICE_PATH_BYTES]) {
    wchar_t wide_name[PUMICE_WIDE_LENGTH];
    const wchar_t *wide = pumice_widen(name, wide_name) ? _wgetenv(wide_name) : NULL;
    return wide && WideCharToMultiByte(CP_UTF8, 0, wide, -1, value, PUMICE_PATH_BYTES, NULL, NULL);
}

static void user_cache(char path[PUMICE_PATH_BYTES]) {
    pumice_path_from(path, "LOCALAPPDATA", "/pumice/Cache");
}

static void make_directory(const char *path) {
    wchar_t wide[PUMICE_WIDE_LENGTH];
    if (pumice_widen(path, wide)) _wmkdir(wide);
}

FILE *pumice_open_file(const char *path, bool is_write) {
    wchar_t wide[PUMICE_WIDE_LENGTH];
    return pumice_widen(path, wide) ? _wfopen(wide, is_write ? L"wb" : L"rb") : NULL;
}

bool pumice_replace_file(const char *source, const char *destination) {
    wchar_t from[PUMICE_WIDE_LENGTH], to[PUMICE_WIDE_LENGTH];
    return pumice_widen(source, from) && pumice_widen(destination, to) &&
           MoveFileExW(from, to, MOVEFILE_REPLACE_EXISTING);
}

void pumice_remove_file(const char *path) {
    wchar_t wide[PUMICE_WIDE_LENGTH];
    if (pumice_widen(path, wide)) _wremove(wide);
}

bool pumice_seek(FILE *file, uint64_t offset) {
    return _fseeki64(file, (int64_t)offset, SEEK_SET) == 0;
}

int pumice_descriptor_of(FILE *file) {
    return _fileno(file);
}

bool pumice_file_size(int descriptor, uint64_t *nbytes) {
    struct _stat64 status;
    if (descriptor < 0 || _fstat64(descriptor, &status) != 0) return false;
    *nbytes = (uint64_t)status.st_size;
    return (status.st_mode & _S_IFMT) == _S_IFREG;
}

static void *map(int descriptor, uint64_t start, size_t nbytes) {
    HANDLE mapping = CreateFileMappingW((HANDLE)_get_osfhandle(descriptor), NULL, PAGE_READONLY, 0, 0, NULL);
    if (!mapping) return NULL;
    void *address = MapViewOfFile(mapping, FILE_MAP_READ, (DWORD)(start >> 32), (DWORD)start, nbytes);
    CloseHandle(mapping); /* the view keeps it alive */
    return address;
}

static void unmap(void *address, size_t nbytes) {
    (void)nbytes;
    UnmapViewOfFile(address);
}

#else
#include <sys/mman.h>

#define SEPARATORS "/"

static bool read_variable(const char *name, char value[PUMICE_PATH_BYTES]) {
    const char *found = getenv(name);
    return found && snprintf(value, PUMICE_PATH_BYTES, "%s", found) < PUMICE_PATH_BYTES;
}

static void user_cache(char path[PUMICE_PATH_BYTES]) {
    if (!pumice_path_from(path, "XDG_CACHE_HOME", "/pumice")) pumice_path_from(path, "HOME", "/.cache/pumice");
}

static void make_directory(const char *path) {
    mkdir(path, 0777);
}

FILE *pumice_open_file(const char *path, bool is_write) {
    return fopen(path, is_write ? "wb" : "rb");
}

bool pumice_replace_file(const char *source, const char *destination) {
    return rename(source, destination) == 0;
}

void pumice_remove_file(const char *path) {
    remove(path);
}

bool pumice_seek(FILE *file, uint64_t offset) {
    return fseeko(file, (off_t)offset, SEEK_SET) == 0;
}

int pumice_descriptor_of(FILE *file) {
    return fileno(file);
}

bool pumice_file_size(int descriptor, uint64_t *nbytes) {
    struct stat status;
    if (fstat(descriptor, &status) != 0) return false;
    *nbytes = (uint64_t)status.st_size;
    return S_ISREG(status.st_mode);
}

static void *map(int descriptor, uint64_t start, size_t nbytes) {
    void *address = mmap(NULL, nbytes, PROT_READ, MAP_PRIVATE, descriptor, (off_t)start);
    return address == MAP_FAILED ? NULL : address;
}

static void unmap(void *address, size_t nbytes) {
    munmap(address, nbytes);
}
#endif

/* Maps some bytes of a file for reading, or returns NULL. The file must hold them all. */
const unsigned char *pumice_map_file(int descriptor, uint64_t offset, size_t nbytes) {
    size_t lead = (size_t)(offset % MAPPING_ALIGNMENT);
    const unsigned char *start = (const unsigned char *)map(descriptor, offset - lead, lead + nbytes);
    return start ? start + lead : NULL;
}

void pumice_unmap_file(const unsigned char *data, uint64_t offset, size_t nbytes) {
    size_t lead = (size_t)(offset % MAPPING_ALIGNMENT);
    unmap((void *)(uintptr_t)(data - lead), lead + nbytes);
}

/* Sets `path` to a variable's value and then `rest`, if the variable is set and the result fits. */
bool pumice_path_from(char path[PUMICE_PATH_BYTES], const char *variable, const char *rest) {
    bool fits = read_variable(variable, path) && path[0] && strlen(path) + strlen(rest) < PUMICE_PATH_BYTES;
    if (fits)
        strcat(path, rest);
    else
        path[0] = '\0';
    return fits;
}

void pumice_default_cache_directory(char path[PUMICE_PATH_BYTES]) {
    if (!pumice_path_from(path, "PUMICE_CACHE_DIR", "")) user_cache(path);
}

/* Makes the folders above a file. A failure shows when the file is opened. */
void pumice_make_directories(char *path) {
    for (char *end = strpbrk(path + 1, SEPARATORS); end; end = strpbrk(end + 1, SEPARATORS)) {
        char separator = *end;
        *end = '\0';
        make_directory(path);
        *end = separator;
    }
}
