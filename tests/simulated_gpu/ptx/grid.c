/* Runs a launch: one block at a time, and in it each warp from one barrier to the next. */
#include "tests/simulated_gpu/ptx/warp.h"

#include <string.h>
#include <sys/mman.h>

enum { MAX_WARPS = MAX_THREADS / LANES };
#define WORKSPACE_BYTES ((size_t)4 << 30)

typedef struct {
    Block block;
    char *workspace; /* what is left of it */
    char *constants;
    int threads, warp_count;
    Warp warps[MAX_WARPS];
    char *register_files; /* one for each warp */
} Run;

/* Every launch lays its registers and variables out in the same pages, which stay in the cache. */
static char *whole_workspace(void) {
    static char *pages;
    if (!pages)
        pages = reserve_pages(WORKSPACE_BYTES, PROT_READ | PROT_WRITE);
    return pages;
}

static void *take_room(Run *run, size_t bytes) {
    char *room = run->workspace;
    run->workspace += round_up((int64_t)bytes, 64);
    if ((size_t)(run->workspace - whole_workspace()) > WORKSPACE_BYTES)
        FAULT("a block has more registers and variables than are simulated");
    return room;
}

static void broadcast(void *lanes, uint64_t bits, bool wide) {
    if (wide)
        for (int i = 0; i < LANES; i++)
            ((uint64_t *)lanes)[i] = bits;
    else
        for (int i = 0; i < LANES; i++)
            ((uint32_t *)lanes)[i] = (uint32_t)bits;
}

static void set_triple(Run *run, int first, const uint32_t values[3]) {
    for (int axis = 0; axis < 3; axis++)
        broadcast(run->constants + (first + axis) * NARROW_BYTES, values[axis], false);
}

static void lay_out_constants(Run *run, const char *parameters) {
    run->constants = take_room(run, run->block.kernel->constant_bytes);
    set_triple(run, BLOCK_SIZE, run->block.grid->threads);
    set_triple(run, GRID_SIZE, run->block.grid->blocks);
    VEC_EACH (constant, run->block.kernel->constants) {
        uint64_t bits = constant->parameter_bytes ? 0 : constant->bits;
        if (constant->parameter_bytes)
            memcpy(&bits, parameters + constant->bits, constant->parameter_bytes);
        broadcast(run->constants + constant->operand.offset, bits, constant->operand.wide);
    }
}

static size_t total_bytes(const Run *run, const Memory *memory) {
    return memory->thread_stride ? memory->thread_stride * (size_t)run->threads : memory->bytes;
}

static Memory lay_out_variable(Run *run, const Variable *variable, char *parameters) {
    Memory memory = {.name = variable->name, .address = variable->address};
    memory.bytes = variable->dynamic ? run->block.grid->dynamic_shared_bytes : variable->bytes;
    if (variable->of_kernel) {
        memory.data = parameters + variable->offset;
        return memory;
    }
    if (variable->space != SPACE_SHARED)
        memory.thread_stride = (size_t)round_up(variable->bytes, 4);
    size_t bytes = total_bytes(run, &memory);
    memory.data = take_room(run, bytes);
    if (variable->space != SPACE_PARAM)
        memory.shadow = shadow_at(take_room(run, shadow_size(bytes)), bytes);
    return memory;
}

static void lay_out_warps(Run *run) {
    const uint32_t *size = run->block.grid->threads;
    uint32_t index[3] = {0};
    for (int w = 0; w < run->warp_count; w++) {
        uint32_t(*values)[LANES] = take_room(run, THREAD_VALUES * NARROW_BYTES);
        for (uint32_t lane = 0; lane < LANES; lane++) {
            values[LANE_INDEX][lane] = lane;
            for (int axis = 0; axis < 3; axis++)
                values[THREAD_INDEX + axis][lane] = index[axis];
            for (int axis = 0; axis < 3 && ++index[axis] == size[axis]; axis++)
                index[axis] = 0;
        }
        Warp *warp = &run->warps[w];
        warp->block = &run->block;
        warp->first_thread = (uint32_t)w * LANES;
        warp->banks[BANK_CONSTANTS] = run->constants;
        warp->banks[BANK_THREAD] = (char *)values;
    }
    for (int w = 0; w < run->warp_count; w++) {
        run->warps[w].copies = take_room(run, MAX_PENDING_COPIES * sizeof(PendingCopy));
        memset(run->warps[w].copy_groups, 0, sizeof run->warps[w].copy_groups);
    }
    run->register_files =
        take_room(run, (size_t)run->warp_count * run->block.kernel->register_bytes);
}

static void start_warp(const Run *run, Warp *warp, char *registers) {
    uint32_t lanes = MIN(LANES, run->threads - warp->first_thread);
    warp->banks[BANK_REGISTERS] = registers;
    warp->live = UINT32_MAX >> (LANES - lanes);
    warp->paths[0] = (Path){.lanes = warp->live};
    warp->path_count = 1;
    warp->copy_count = 0;
}

/* Lets all threads that have not exited pass the barrier, which must be the same one for all. */
static bool pass_barrier(Run *run) {
    const Step *barrier = NULL;
    for (Warp *warp = run->warps; warp < run->warps + run->warp_count; warp++)
        for (Path *path = warp->paths; path < warp->paths + warp->path_count; path++) {
            const Step *step = &run->block.kernel->steps.items[path->step];
            if (step->kind != STEP_BARRIER || (barrier && step != barrier))
                lane_fault(warp, step, (uint32_t)__builtin_ctz(path->lanes),
                           "divergent barrier: other threads wait somewhere else");
            barrier = step;
            *path = (Path){.step = path->step + 1, .lanes = path->lanes};
        }
    return barrier;
}

static void run_block(Run *run) {
    const Kernel *kernel = run->block.kernel;
    set_triple(run, BLOCK_INDEX, run->block.index);
    for (Memory *memory = run->block.variables + kernel->parameters.count;
         memory < run->block.variables + kernel->variables.count; memory++)
        if (is_tracked(memory))
            shadow_clear(&memory->shadow, total_bytes(run, memory));

    timeline_begin_block();
    char *registers = run->register_files;
    for (Warp *warp = run->warps; warp < run->warps + run->warp_count; warp++) {
        start_warp(run, warp, registers);
        warp->stamp = timeline.interval + warp->first_thread;
        run_warp(warp);
        if (warp->live) /* otherwise the next warp takes over its registers, warm in the cache */
            registers += kernel->register_bytes;
    }
    while (pass_barrier(run)) {
        timeline_begin_interval();
        for (Warp *warp = run->warps; warp < run->warps + run->warp_count; warp++) {
            warp->stamp = timeline.interval + warp->first_thread;
            run_warp(warp);
        }
    }
}

void run_kernel(const Kernel *kernel, Device *device, const Grid *grid, char *parameters) {
    Run run;
    run.block = (Block){.kernel = kernel, .grid = grid, .device = device};
    run.workspace = whole_workspace();
    run.threads = block_threads(grid);
    run.warp_count = (int)ceil_div(run.threads, LANES);
    run.block.variables = take_room(&run, (size_t)kernel->variables.count * sizeof(Memory));
    for (int i = 0; i < kernel->variables.count; i++)
        run.block.variables[i] = lay_out_variable(&run, &kernel->variables.items[i], parameters);
    lay_out_constants(&run, parameters);
    lay_out_warps(&run);

    /* Hardware tends to start with the first block, but promises no order. */
    uint32_t *index = run.block.index;
    for (index[2] = grid->blocks[2]; index[2]--;)
        for (index[1] = grid->blocks[1]; index[1]--;)
            for (index[0] = grid->blocks[0]; index[0]--;)
                run_block(&run);
}
