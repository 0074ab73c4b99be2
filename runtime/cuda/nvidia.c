/* Finds NVIDIA's libraries and their symbols, and says what to do when one is missing. */
#include "runtime/cuda/nvidia.h"

#include <dlfcn.h>
#include <glob.h>
#include <limits.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    const char *name;
    size_t offset;
} Symbol;

#define TYPE(...)
#define CONSTANT(...)
#define CALL(result, name, suffix, parameters) {#name suffix, offsetof(TABLE, name)},

#define TABLE MlrtCudaDriver
static const Symbol driver_symbols[] = {
#include "runtime/cuda/driver.def"
    {0},
};
#undef TABLE

#define TABLE MlrtCublas
static const Symbol cublas_symbols[] = {
#include "runtime/cuda/cublas.def"
    {0},
};
#undef TABLE

#define TABLE MlrtNvrtc
static const Symbol nvrtc_symbols[] = {
#include "runtime/cuda/nvrtc.def"
    {0},
};
#undef TABLE

#define TABLE MlrtNccl
static const Symbol nccl_symbols[] = {
#include "runtime/cuda/nccl.def"
    {0},
};
#undef TABLE

static const char *path_of(void *library) {
    struct link_map *map = NULL;
    return dlinfo(library, RTLD_DI_LINKMAP, &map) == 0 ? map->l_name : "";
}

/* Gives the first name that the library lacks, or NULL. */
static const char *bind_symbols(void *library, const Symbol *symbols, void *table) {
    for (const Symbol *symbol = symbols; symbol->name; symbol++) {
        void *address = dlsym(library, symbol->name);
        if (!address)
            return symbol->name;
        memcpy((char *)table + symbol->offset, &address, sizeof address);
    }
    return NULL;
}

static void *open_in(const char *folder, size_t folder_length, const char *file) {
    char path[PATH_MAX];
    int length = snprintf(path, sizeof path, "%.*s/%s", (int)folder_length, folder, file);
    return folder_length && length < (int)sizeof path ? dlopen(path, RTLD_NOW) : NULL;
}

static void *open_in_named_folders(const char *file) {
    const char *folders = secure_getenv(MLRT_FOLDERS_SETTING);
    void *library = NULL;
    while (!library && folders && *folders) {
        size_t length = strcspn(folders, ":");
        library = open_in(folders, length, file);
        folders += length + (folders[length] == ':');
    }
    return library;
}

static void *open_in_toolkit(const char *root, const char *file) {
    static const char *const folders[] = {"lib64", "lib"};
    void *library = NULL;
    for (size_t i = 0; root && !library && i < sizeof folders / sizeof *folders; i++) {
        char tail[128];
        snprintf(tail, sizeof tail, "%s/%s", folders[i], file);
        library = open_in(root, strlen(root), tail);
    }
    return library;
}

static void *open_installed(const char *file) {
    void *library = dlopen(file, RTLD_NOW);
    if (!library)
        library = open_in_toolkit(secure_getenv("CUDA_HOME"), file);
    return library ? library : open_in_toolkit("/usr/local/cuda", file);
}

/* PyTorch's wheels bring NVIDIA's libraries, so many machines have them and no toolkit. */
static void *open_in_wheels(const char *file) {
    const char *root = secure_getenv("VIRTUAL_ENV");
    if (!root || !*root || strlen(root) >= PATH_MAX)
        return NULL;
    char pattern[3 * PATH_MAX], *end = pattern;
    for (; *root; *end++ = *root++)
        if (strchr("*?[\\", *root))
            *end++ = '\\';
    snprintf(end, PATH_MAX, "/lib/python3*/site-packages/nvidia/*/lib/%s", file);
    glob_t found = {0};
    void *library =
        glob(pattern, 0, NULL, &found) == 0 ? dlopen(found.gl_pathv[0], RTLD_NOW) : NULL;
    globfree(&found);
    return library;
}

/* `stem` is as "libcublas". A bare `.so` is never opened: it could be any version, or a stub. */
static void *open_newest(void *(*open_file)(const char *), const char *stem, int newest,
                         int oldest) {
    void *library = NULL;
    for (int major = newest; !library && major >= oldest; major--) {
        char file[32];
        snprintf(file, sizeof file, "%s.so.%d", stem, major);
        library = open_file(file);
    }
    return library;
}

static void *open_toolkit_library(const char *title, const char *stem, int newest, int oldest,
                                  MlrtError *error) {
    const char *folders = secure_getenv(MLRT_FOLDERS_SETTING);
    bool has_folders = folders && *folders;
    void *library =
        open_newest(has_folders ? open_in_named_folders : open_installed, stem, newest, oldest);
    if (!library && !has_folders)
        library = open_newest(open_in_wheels, stem, newest, oldest);
    if (library)
        return library;
    mlrt_fail(error, "%s is missing: no %s.so.%d", title, stem, newest);
    for (int major = newest - 1; major >= oldest; major--)
        mlrt_error_append(error, " or %s.so.%d", stem, major);
    mlrt_error_append(
        error, " could be loaded from %s",
        has_folders ? folders : "the loader's path, $CUDA_HOME, /usr/local/cuda or $VIRTUAL_ENV");
    return NULL;
}

static bool bind_toolkit_library(void *library, const Symbol *symbols, void *table,
                                 MlrtError *error) {
    const char *missing = bind_symbols(library, symbols, table);
    if (missing)
        return mlrt_fail(error, "%s has no `%s`", path_of(library), missing);
    return true;
}

bool mlrt_load_cublas(MlrtCublas *cublas, int driver_version, MlrtError *error) {
    int major = mlrt_cuda_major(driver_version);
    void *library = open_toolkit_library("cuBLAS", "libcublas",
                                         major < MLRT_NEWEST_CUDA ? major : MLRT_NEWEST_CUDA,
                                         MLRT_OLDEST_CUDA, error);
    if (!library || !bind_toolkit_library(library, cublas_symbols, cublas, error))
        return mlrt_error_append(error, "\nhelp: " MLRT_TOOLKIT_HELP);
    cublas->path = path_of(library);
    return true;
}

bool mlrt_load_nccl(MlrtNccl *nccl, MlrtError *error) {
    enum { VERSION = 2 };
    void *library = open_toolkit_library("NCCL", "libnccl", VERSION, VERSION, error);
    if (!library || !bind_toolkit_library(library, nccl_symbols, nccl, error))
        return mlrt_error_append(error, "\nnote: NCCL is a package of its own, such as `libnccl2`"
                                        "\nhelp: " MLRT_TOOLKIT_HELP);
    return true;
}

bool mlrt_load_nvrtc(MlrtNvrtc *nvrtc, MlrtError *error) {
    void *library =
        open_toolkit_library("NVRTC", "libnvrtc", MLRT_NEWEST_CUDA, MLRT_OLDEST_CUDA, error);
    if (!library || !bind_toolkit_library(library, nvrtc_symbols, nvrtc, error))
        return false;
    int major = 0, minor = 0;
    nvrtc->nvrtcVersion(&major, &minor);
    nvrtc->version = 1000 * major + 10 * minor;
    nvrtc->path = path_of(library);

    /* NVRTC asks the loader for its second half by name alone, and would not find it beside it. */
    char builtins[64];
    snprintf(builtins, sizeof builtins, "libnvrtc-builtins.so.%d.%d", major, minor);
    const char *slash = strrchr(nvrtc->path, '/');
    if (slash)
        open_in(nvrtc->path, (size_t)(slash - nvrtc->path), builtins);
    return true;
}

static bool start_driver(MlrtCudaDriver *driver, MlrtError *error) {
    CUresult started = driver->cuInit(0);
    if (started == CUDA_ERROR_STUB_LIBRARY)
        return mlrt_fail(error, "the NVIDIA driver is missing: libcuda.so.1 is the toolkit's stub\n"
                                "help: take the `stubs` folder out of LD_LIBRARY_PATH");
    if (started != CUDA_ERROR_NO_DEVICE &&
        !(mlrt_cuda_succeeded(driver, "cuInit", started, error) &&
          MLRT_CUDA_CALL(driver, error, cuDeviceGetCount, &driver->gpu_count)))
        return false;
    if (driver->gpu_count == 0)
        return mlrt_fail(error, "the CUDA driver finds no GPU\n"
                                "help: check `nvidia-smi` and CUDA_VISIBLE_DEVICES, or build with "
                                "`--device cpu`");
    return true;
}

bool mlrt_load_cuda_driver(MlrtCudaDriver *driver, MlrtError *error) {
    *driver = (MlrtCudaDriver){0};
    void *library = dlopen("libcuda.so.1", RTLD_NOW);
    if (!library)
        return mlrt_fail(error,
                         "the NVIDIA driver for CUDA is missing: %s\n"
                         "help: install it (a container needs `--gpus all`), or build with "
                         "`--device cpu`",
                         dlerror());
    const char *missing = bind_symbols(library, driver_symbols, driver);
    if (!missing && !start_driver(driver, error))
        return false;
    if (!missing && !MLRT_CUDA_CALL(driver, error, cuDriverGetVersion, &driver->version))
        return false;
    if (mlrt_cuda_major(driver->version) < MLRT_OLDEST_CUDA)
        return mlrt_fail(error,
                         "the NVIDIA driver is too old: it does not run CUDA %d\n"
                         "help: update the driver",
                         MLRT_OLDEST_CUDA);
    return true;
}

bool mlrt_cuda_succeeded(const MlrtCudaDriver *driver, const char *call, CUresult result,
                         MlrtError *error) {
    if (result == CUDA_SUCCESS)
        return true;
    const char *name = NULL, *words = NULL;
    driver->cuGetErrorName(result, &name);
    driver->cuGetErrorString(result, &words);
    return mlrt_fail(error,
                     result == CUDA_ERROR_OUT_OF_MEMORY
                         ? "%s failed: %s (%s, %d)" MLRT_BUSY_GPU_HELP
                         : "%s failed: %s (%s, %d)",
                     call, words ? words : "unknown error", name ? name : "no name", result);
}

bool mlrt_query_gpu(const MlrtCudaDriver *driver, int number, MlrtGpuFacts *facts,
                    MlrtError *error) {
    int major = 0, minor = 0;
    bool known =
        MLRT_CUDA_CALL(driver, error, cuDeviceGet, &facts->handle, number) &&
        MLRT_CUDA_CALL(driver, error, cuDeviceGetName, facts->name, sizeof facts->name,
                       facts->handle) &&
        MLRT_CUDA_CALL(driver, error, cuDeviceTotalMem, &facts->total_bytes, facts->handle) &&
        MLRT_CUDA_CALL(driver, error, cuDeviceGetAttribute, &major,
                       CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, facts->handle) &&
        MLRT_CUDA_CALL(driver, error, cuDeviceGetAttribute, &minor,
                       CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, facts->handle);
    facts->architecture = 10 * major + minor;
    return known;
}
