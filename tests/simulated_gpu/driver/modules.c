/* Loading cubins and PTX, and launching their kernels within the limits of hardware. */
#include "tests/simulated_gpu/ptx/module.h"

#include <elf.h>
#include <stdlib.h>
#include <string.h>

enum { DEFAULT_SHARED_BYTES = 48 << 10, MAX_BLOCK_REGISTERS = 65536 };

typedef struct {
    Task task;
    const Function *function;
    Grid grid;
    char parameters[];
} Launch;

static const Elf64_Shdr *find_section(const char *cubin, const char *name) {
    const Elf64_Ehdr *header = (const Elf64_Ehdr *)cubin;
    const Elf64_Shdr *sections = (const Elf64_Shdr *)(cubin + header->e_shoff);
    const char *names = cubin + sections[header->e_shstrndx].sh_offset;
    for (int i = 0; i < header->e_shnum; i++)
        if (!strcmp(names + sections[i].sh_name, name))
            return &sections[i];
    return NULL;
}

/* With -lineinfo, a cubin keeps the PTX that it was made from, with a NUL after each line. */
static char *ptx_of_cubin(Arena *arena, const char *cubin) {
    const Elf64_Shdr *section = find_section(cubin, ".nv_debug_ptx_txt");
    if (!section)
        FAULT("the cubin holds no PTX to interpret: compile it with -lineinfo");
    char *text = memcpy(arena_alloc(arena, section->sh_size + 1), cubin + section->sh_offset,
                        section->sh_size);
    for (size_t i = 0; i < section->sh_size; i++)
        if (!text[i])
            text[i] = '\n';
    return text;
}

/* .nv.info is a list of attributes, one of which pairs a kernel's symbol with its registers. */
static void read_register_counts(Module *module, const char *cubin) {
    enum { HAS_PAYLOAD = 4, REGISTER_COUNT = 0x2F };
    const Elf64_Shdr *info = find_section(cubin, ".nv.info");
    if (!info)
        return;
    const Elf64_Sym *symbols =
        (const Elf64_Sym *)(cubin + find_section(cubin, ".symtab")->sh_offset);
    const char *names = cubin + find_section(cubin, ".strtab")->sh_offset;
    for (size_t at = 0; at < info->sh_size;) {
        const struct {
            uint8_t format, attribute;
            uint16_t bytes;
            uint32_t symbol, count;
        } *entry = (const void *)(cubin + info->sh_offset + at);
        at += 4 + (entry->format == HAS_PAYLOAD ? entry->bytes : 0);
        if (entry->attribute != REGISTER_COUNT)
            continue;
        Function *function = table_get(&module->functions, names + symbols[entry->symbol].st_name);
        if (function)
            function->registers = (int)entry->count;
    }
}

/* PTX 9.0 came with CUDA 13.0. A cubin needs only the same major version of the driver. */
static CUresult check_compatible(const Module *module, bool is_cubin) {
    int device = gpu.settings.architecture, driver = gpu.settings.driver_version;
    int needed = (module->version / 10 + 4) * 1000 + (is_cubin ? 0 : module->version % 10 * 10);
    if (module->target > device || (is_cubin && module->target / 10 != device / 10))
        return CUDA_ERROR_NO_BINARY_FOR_GPU;
    if (driver < needed)
        return is_cubin ? CUDA_ERROR_INVALID_IMAGE : CUDA_ERROR_UNSUPPORTED_PTX_VERSION;
    return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule *loaded, const void *image) {
    ENTER(NEEDS_CONTEXT);
    require_no_capture();
    bool is_cubin = !strncmp(image, ELFMAG, SELFMAG);
    Module *module = allocate(sizeof *module);
    Arena *arena = &module->arena;
    module->device = current_device();
    module_read(module,
                is_cubin ? ptx_of_cubin(arena, image) : arena_string(arena, image, strlen(image)));
    if (is_cubin)
        read_register_counts(module, image);
    CUresult status = check_compatible(module, is_cubin);
    if (status == CUDA_SUCCESS)
        *loaded = module;
    else
        module_free(module);
    return status;
}

CUresult cuModuleUnload(CUmodule module) {
    ENTER(NEEDS_CONTEXT);
    require_no_capture();
    require_current(module->device, "module");
    finish_device(module->device);
    module_free(module);
    return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    ENTER(NEEDS_CONTEXT);
    *function = table_get(&module->functions, name);
    return *function && (*function)->is_kernel ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

static void require_decoded(Function *function) {
    if (!function->kernel)
        function->kernel = decode_kernel(function);
}

static size_t most_shared_bytes(int architecture) {
    size_t kibibytes = architecture < 80                          ? 64
                       : architecture == 80 || architecture == 87 ? 163
                       : architecture >= 90 && architecture < 120 ? 227
                                                                  : 99;
    return kibibytes << 10;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
    ENTER(NEEDS_CONTEXT);
    if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES)
        FAULT("attribute %d is not simulated", attribute);
    require_decoded(function);
    if (value < 0 || function->kernel->shared_bytes + (size_t)value >
                         most_shared_bytes(gpu.settings.architecture))
        return CUDA_ERROR_INVALID_VALUE;
    function->allowed_dynamic_bytes = (size_t)value;
    return CUDA_SUCCESS;
}

static void check_limits(const Function *function, const Grid *grid) {
    static const uint32_t most_blocks[] = {INT32_MAX, 65535, 65535};
    static const uint32_t most_threads[] = {MAX_THREADS, MAX_THREADS, 64};
    const char *name = function->name;
    for (int axis = 0; axis < 3; axis++) {
        if (!grid->blocks[axis] || grid->blocks[axis] > most_blocks[axis])
            FAULT("launch limit: %s has %u blocks along %c, not 1 to %u", name, grid->blocks[axis],
                  'x' + axis, most_blocks[axis]);
        if (!grid->threads[axis] || grid->threads[axis] > most_threads[axis])
            FAULT("launch limit: %s has %u threads along %c, not 1 to %u", name,
                  grid->threads[axis], 'x' + axis, most_threads[axis]);
    }
    int threads = block_threads(grid);
    if (threads > function->kernel->most_threads)
        FAULT("launch limit: %s has %d threads a block, and allows %d", name, threads,
              function->kernel->most_threads);
    if (round_up(threads, LANES) * round_up(function->registers, 8) > MAX_BLOCK_REGISTERS)
        FAULT("launch limit: %s has %d threads of %d registers, and a block has %d registers", name,
              threads, function->registers, MAX_BLOCK_REGISTERS);
    size_t shared_bytes = function->kernel->shared_bytes + grid->dynamic_shared_bytes;
    size_t most_bytes = function->allowed_dynamic_bytes
                            ? function->kernel->shared_bytes + function->allowed_dynamic_bytes
                            : DEFAULT_SHARED_BYTES;
    if (shared_bytes > most_bytes)
        FAULT("launch limit: %s has %zu bytes of shared memory, and a block has %zu", name,
              shared_bytes, most_bytes);
}

static void run_launch(Task *task) {
    Launch *launch = (Launch *)task;
    run_kernel(launch->function->kernel, launch->function->module->device, &launch->grid,
               launch->parameters);
    gpu.counters.kernels_run++;
}

CUresult cuLaunchKernel(CUfunction f, unsigned gridDimX, unsigned gridDimY, unsigned gridDimZ,
                        unsigned blockDimX, unsigned blockDimY, unsigned blockDimZ,
                        unsigned sharedMemBytes, CUstream hStream, void **kernelParams,
                        void **extra) {
    ENTER(NEEDS_CONTEXT);
    require_current(f->module->device, "kernel");
    require_decoded(f);
    if (extra || (f->kernel->parameters.count && !kernelParams))
        FAULT("%s needs its arguments in kernelParams", f->name);
    Grid grid = {{gridDimX, gridDimY, gridDimZ}, {blockDimX, blockDimY, blockDimZ}, sharedMemBytes};
    check_limits(f, &grid);
    size_t bytes = sizeof(Launch) + f->kernel->parameter_bytes;
    Launch *launch = allocate(bytes);
    *launch =
        (Launch){{.name = f->name, .bytes = bytes, .run = run_launch, .computes = true}, f, grid};
    VEC_EACH (parameter, f->kernel->parameters)
        memcpy(launch->parameters + parameter->offset, *kernelParams++, parameter->bytes);
    stream_submit(hStream, &launch->task);
    return CUDA_SUCCESS;
}
