/* Matrix multiplications, with the checks that a kernel's accesses get. */
#include "tests/simulated_gpu/driver/matmul.h"

#include "tests/simulated_gpu/driver/formats.h"
#include "tests/simulated_gpu/driver/memory.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { TILE_COLUMNS = 4, TILE_BYTES = 64, BLOCK_DEPTH = 256, BLOCK_COLUMNS = 256 };

typedef struct {
    Task task;
    Matmul matmul;
} Multiplication;

/* Where element (i, j) of a matrix is, once it is transposed as asked. */
typedef struct {
    void *data;
    int64_t down, across;
} View;

static float narrowed(float value, Precision precision) {
    return float_of(precision == MATMUL_TF32 ? tf32_bits(value) : bf16_bits(value));
}

#define ELEMENT float
#define NAMED(name) name##_f32
#define NARROWED(value, precision) narrowed(value, precision)
#define MULTIPLY_ADD fmaf
#include "tests/simulated_gpu/driver/matmul_loops.h"

#define ELEMENT double
#define NAMED(name) name##_f64
#define NARROWED(value, precision) ((void)(precision), (value))
#define MULTIPLY_ADD fma
#include "tests/simulated_gpu/driver/matmul_loops.h"

static uint64_t member_address(const Matrix *matrix, int64_t member) {
    if (matrix->is_table) {
        uint64_t place = matrix->address + (uint64_t)member * sizeof(uint64_t), address;
        Memory *table = memory_require(place, sizeof address, "a table of addresses");
        if (!memory_track(table, place, sizeof address, ACCESS_READ, "a table of addresses"))
            FAULT("uninitialized read: a table of addresses, at %s", memory_describe(place));
        memcpy(&address, memory_data(table, place), sizeof address);
        return address;
    }
    return matrix->address + (uint64_t)(member * matrix->batch_stride) * matrix->element_bytes;
}

static Memory *require_member(const Matrix *matrix, int64_t member, const char *name) {
    size_t elements = (size_t)((matrix->columns - 1) * matrix->leading + matrix->rows);
    uint64_t address = member_address(matrix, member);
    if (address % MAX(matrix->element_bytes, matrix->alignment))
        FAULT("misaligned: %s, at %s", name, memory_describe(address));
    return memory_require(address, elements * matrix->element_bytes, name);
}

/* Each member counts as a block, in which one thread reads A and B and another has C. So C races
 * with whatever it overlaps. */
static void *track_member(const Matmul *matmul, const Matrix *matrix, int64_t member, Access access,
                          const char *name) {
    if (!matrix->rows || !matrix->columns)
        return NULL;
    Memory *memory = require_member(matrix, member, name);
    size_t size = matrix->element_bytes;
    size_t start = member_address(matrix, member) - memory->address;
    bool dense = matrix->leading == matrix->rows;
    size_t run_bytes = (size_t)(matrix->rows * (dense ? matrix->columns : 1)) * size;
    for (int64_t run = 0; run < (dense ? 1 : matrix->columns); run++) {
        size_t offset = start + (size_t)(run * matrix->leading) * size;
        Stamp thread = timeline.block + (matrix == &matmul->c);
        Hazard hazard = track(&memory->shadow, offset, run_bytes, access, thread);
        bool overlap = hazard == RACE_IN_BLOCK || hazard == RACE_OF_BLOCKS;
        if (hazard)
            FAULT("%s: %s of member %" PRId64 ", %zu bytes at %s",
                  overlap ? "C overlaps an operand or another C" : hazard_text(hazard), name,
                  member, run_bytes, memory_describe(memory->address + offset));
    }
    return memory->data + start;
}

/* A matrix of bf16 is seen through a dense copy in floats, which close_view releases. */
static View open_view(const Matrix *matrix, void *data) {
    int64_t leading = matrix->leading;
    if (matrix->element_bytes == 2) {
        const uint16_t *stored = data;
        float *copy = data = allocate((size_t)(matrix->rows * matrix->columns) * sizeof(float));
        leading = matrix->rows;
        for (int64_t j = 0; j < matrix->columns; j++)
#pragma omp simd
            for (int64_t i = 0; i < leading; i++)
                copy[j * leading + i] = float_of((uint32_t)stored[j * matrix->leading + i] << 16);
    }
    return matrix->transposed ? (View){data, leading, 1} : (View){data, 1, leading};
}

/* The copy is rounded into `result`, unless that is NULL. */
static void close_view(const Matrix *matrix, View view, uint16_t *result) {
    if (matrix->element_bytes != 2)
        return;
    const float *copy = view.data;
    for (int64_t j = 0; result && j < matrix->columns; j++)
#pragma omp simd
        for (int64_t i = 0; i < matrix->rows; i++)
            result[j * matrix->leading + i] = bf16_bits(copy[j * matrix->rows + i]) >> 16;
    free(view.data);
}

static void add_bias(const Matmul *matmul, View c) {
    const Matrix *bias = &matmul->bias;
    View column = open_view(bias, track_member(matmul, bias, 0, ACCESS_READ, "the bias"));
    for (int64_t j = 0; j < matmul->c.columns; j++)
        for (int64_t i = 0; i < bias->rows; i++)
            ((float *)c.data)[j * c.across + i] += ((const float *)column.data)[i];
    close_view(bias, column, NULL);
}

static void run_matmul(Task *task) {
    const Matmul *matmul = &((Multiplication *)task)->matmul;
    int64_t depth = matmul->a.transposed ? matmul->a.rows : matmul->a.columns;
    for (int64_t member = 0; member < matmul->batch; member++) {
        timeline_begin_block();
        View a = open_view(&matmul->a, track_member(matmul, &matmul->a, member, ACCESS_READ, "A"));
        View b = open_view(&matmul->b, track_member(matmul, &matmul->b, member, ACCESS_READ, "B"));
        if (matmul->beta != 0)
            track_member(matmul, &matmul->c, member, ACCESS_READ, "C");
        void *result = track_member(matmul, &matmul->c, member, ACCESS_WRITE, "C");
        View c = open_view(&matmul->c, result);
        (matmul->precision == MATMUL_F64 ? multiply_f64 : multiply_f32)(matmul, a, b, c, depth);
        if (matmul->bias.columns)
            add_bias(matmul, c);
        close_view(&matmul->a, a, NULL);
        close_view(&matmul->b, b, NULL);
        close_view(&matmul->c, c, result);
    }
    gpu.counters.matmuls++;
    gpu.counters.matmuls_with_bias += matmul->bias.columns > 0;
    gpu.counters.matmuls_from_tables += matmul->c.is_table;
    gpu.counters.matmuls_tf32 += matmul->precision == MATMUL_TF32;
    gpu.counters.matmuls_bf16 += matmul->precision == MATMUL_BF16;
    gpu.counters.matmul_flops += 2 * matmul->batch * matmul->c.rows * matmul->c.columns * depth;
}

static void check_matrix(const Matmul *matmul, const Matrix *matrix, const char *name) {
    if (matrix->leading < MAX(1, matrix->rows))
        FAULT("the leading dimension of %s is %" PRId64 ", but it has %" PRId64 " rows", name,
              matrix->leading, matrix->rows);
    if (!matrix->rows || !matrix->columns || !matmul->batch)
        return;
    const Memory *memory = matrix->is_table ? memory_require(matrix->address, sizeof(void *), name)
                                            : require_member(matrix, 0, name);
    if (memory->pinned)
        FAULT("%s is not device memory", name);
    require_current(memory->device, "matrix");
}

CUresult simulated_gpu_create_blas(const char *call, Blas *blas) {
    ENTER_AS(call, NEEDS_CONTEXT);
    require_no_capture();
    *blas = (Blas){.context = current_device()};
    return CUDA_SUCCESS;
}

CUresult simulated_gpu_host_call(const char *call) {
    ENTER_AS(call, NEEDS_CONTEXT);
    return CUDA_SUCCESS;
}

CUresult simulated_gpu_multiply(const char *call, const Blas *blas, const Matmul *matmul) {
    ENTER_AS(call, NEEDS_CONTEXT);
    require_current(blas->context, "handle");
    if (blas->workspace_bytes)
        require_current(
            memory_require(blas->workspace, blas->workspace_bytes, "the workspace")->device,
            "workspace");
    else if (stream_is_capturing(blas->stream))
        FAULT("without a workspace it may allocate during a capture; cublasSetStream discards one");
    check_matrix(matmul, &matmul->a, "A");
    check_matrix(matmul, &matmul->b, "B");
    check_matrix(matmul, &matmul->c, "C");
    if (matmul->bias.columns)
        check_matrix(matmul, &matmul->bias, "the bias");
    if (!matmul->c.rows || !matmul->c.columns)
        return CUDA_SUCCESS;
    Multiplication *task = allocate(sizeof *task);
    *task = (Multiplication){
        {.name = call, .bytes = sizeof *task, .run = run_matmul, .computes = true}, *matmul};
    stream_submit(blas->stream, &task->task);
    return CUDA_SUCCESS;
}
