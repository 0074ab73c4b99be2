/*
 * Stockham's FFT of each row: one stage for each factor of the length, from one buffer to another.
 * A stage of radix r finds `width` signals interleaved, and splits each into r shorter ones:
 *
 *   y[q + width * (r * p + k)] =
 *       w^(p * k) * (sum over j of x[q + width * (p + count * j)] * u^(j * k))
 *
 * where q < width, p < count, and u and w are the roots of unity of the orders r and r * count.
 * For a length of 64, as 8 * 8:
 *
 *   stage 1   width 1, count 8   lanes go along p, and the 8 x 8 results are stored transposed
 *   stage 2   width 8, count 1   lanes go along q, and the results are in their natural order
 */
#include <math.h>

#include "codegen/cpu/butterfly.h"
#include "codegen/cpu/kernels.h"
#include "codegen/cpu/vector.h"

enum { USUAL_RADIX = 8, MOST_STAGES = 32 };

typedef struct {
    Ssa real, imag; /* the addresses of its first parts; NULL for zeros */
    Dim steps[2];   /* from one element to the next, in each part */
} Signal;

typedef struct {
    Emitter *e;
    DType dtype;
    int radix;
    int64_t width, count;
    Signal from, to;
    Ssa twiddles; /* [radix - 1, 2, count], from k = 1 on; NULL in the last stage */
} FftStage;

/*
 * The first radix fills a vector, since the second stage has that many lanes. The last is even if
 * it can be: the highest frequency then takes sums alone, and is real for a real signal.
 */
static int choose_radices(int64_t n, int *radices) {
    int count = 0;
    int64_t twos = n & -n, odd = n / twos;
    for (; twos > USUAL_RADIX; twos /= USUAL_RADIX)
        radices[count++] = USUAL_RADIX;
    if (count == 0 && twos == USUAL_RADIX) {
        radices[count++] = USUAL_RADIX / 2;
        twos = 2;
    }
    int primes[MOST_STAGES], prime_count = 0;
    for (int prime = 3; odd > 1; prime += 2)
        for (; odd % prime == 0; odd /= prime)
            primes[prime_count++] = prime;
    while (prime_count)
        radices[count++] = primes[--prime_count];
    if (twos > 1)
        radices[count++] = (int)twos;
    return count;
}

static Ssa define_twiddles(const FftStage *s) {
    Emitter *e = s->e;
    size_t bytes = (size_t)(2 * s->count * (s->radix - 1) * dtype_bytes(s->dtype));
    char *data = NEW_ARRAY(e->arena, char, bytes);
    for (int64_t k = 1; k < s->radix; k++) {
        for (int64_t p = 0; p < s->count; p++) {
            double parts[2];
            root_of_unity(p * k, s->radix * s->count, parts);
            for (int part = 0; part < 2; part++)
                scalar_write(s->dtype, data, (2 * (k - 1) + part) * s->count + p,
                             scalar_from_double(s->dtype, parts[part]));
        }
    }
    Ssa contents = LLVMConstStringInContext(e->context, data, (unsigned)bytes, true);
    Ssa table = LLVMAddGlobal(e->module, LLVMTypeOf(contents), "twiddles");
    LLVMSetInitializer(table, contents);
    LLVMSetGlobalConstant(table, true);
    LLVMSetLinkage(table, LLVMPrivateLinkage);
    LLVMSetAlignment(table, CACHE_LINE_BYTES);
    return table;
}

static Ssa twiddles_of(const FftStage *s) {
    const int64_t key[] = {KERNEL_FFT, s->dtype, s->radix, s->count};
    void **known = table_slot(&s->e->helpers, key, sizeof key);
    return *known = *known ? *known : define_twiddles(s);
}

static Ssa load_part(const FftStage *s, Ssa part, Dim step, Ssa first, int64_t ahead, Run run) {
    Emitter *e = s->e;
    if (!part)
        return LLVMConstNull(value_type(e, s->dtype, run.width));
    run.stride = step;
    Ssa address = element_address(e, s->dtype, part, index_times(e, first, step));
    return load_run(e, s->dtype, element_after(e, s->dtype, address, dim_mul(step, ahead)), run);
}

/* The element `ahead` of `first`, and those of the other lanes. */
static ComplexSsa load_signal(const FftStage *s, Signal x, Ssa first, int64_t ahead, Run run) {
    Ssa real = load_part(s, x.real, x.steps[0], first, ahead, run);
    return (ComplexSsa){real, load_part(s, x.imag, x.steps[1], first, ahead, run)};
}

static Signal dense_signal(Emitter *e, DType dtype, Ssa start, int64_t part_length) {
    return (Signal){start, element_after(e, dtype, start, part_length), {DIM(1), DIM(1)}};
}

static ComplexSsa twiddled(const FftStage *s, ComplexSsa z, int k, Ssa p, Run run) {
    if (k == 0 || !s->twiddles)
        return z;
    Emitter *e = s->e;
    ComplexSsa w = load_signal(s, dense_signal(e, s->dtype, s->twiddles, s->count), p,
                               2 * s->count * (k - 1), s->width == 1 ? run : SINGLE_RUN);
    w.real = broadcast(e, w.real, 1, (Block){SINGLE_RUN, run});
    w.imag = broadcast(e, w.imag, 1, (Block){SINGLE_RUN, run});
    return complex_product(e, z, w);
}

static void store_transposed(const FftStage *s, ComplexSsa *z, Ssa p, Run run) {
    Emitter *e = s->e;
    Block block = {DENSE_RUN(power_of_two_above(s->radix), s->radix), run};
    block.minor.stride = DIM(s->radix);
    Ssa parts[2][LARGEST_FFT_RADIX + 1], first = index_times(e, p, s->radix);
    for (int k = 0; k < block.major.width; k++) {
        ComplexSsa result = k < s->radix ? twiddled(s, z[k], k, p, run) : z[0];
        parts[0][k] = result.real;
        parts[1][k] = result.imag;
    }
    for (int part = 0; part < 2; part++)
        store_block(e, s->dtype,
                    element_address(e, s->dtype, part ? s->to.imag : s->to.real, first), block,
                    concatenate(e, parts[part], block.major.width));
}

static void emit_butterflies(const FftStage *s, Ssa p, Ssa q, Run run) {
    Emitter *e = s->e;
    ComplexSsa z[LARGEST_FFT_RADIX];
    Ssa first = index_add(e, q, index_times(e, p, s->width));
    for (int j = 0; j < s->radix; j++)
        z[j] = load_signal(s, s->from, first, s->width * s->count * j, run);
    emit_butterfly(e, z, s->radix);
    if (s->width == 1) {
        store_transposed(s, z, p, run);
        return;
    }
    first = index_add(e, q, index_times(e, p, s->width * s->radix));
    Ssa real = element_address(e, s->dtype, s->to.real, first);
    Ssa imag = element_address(e, s->dtype, s->to.imag, first);
    for (int k = 0; k < s->radix; k++) {
        ComplexSsa result = twiddled(s, z[k], k, p, run);
        store_run(e, s->dtype, element_after(e, s->dtype, real, s->width * k), run, result.real);
        store_run(e, s->dtype, element_after(e, s->dtype, imag, s->width * k), run, result.imag);
    }
}

/* Along p in the first stage, and else along q. A last step goes back over the one before it. */
static void emit_vector_loop(const FftStage *s, Ssa p) {
    Emitter *e = s->e;
    int64_t extent = p ? s->width : s->count;
    int most = MIN(native_lanes(e->target, s->dtype), MAX_LANES / power_of_two_above(s->radix));
    int lanes = MIN(most, power_of_two_above(extent));
    Run run = DENSE_RUN(lanes, (int)MIN(lanes, extent));
    Loop each = loop_begin(e, range_to(e, extent), lanes, NOTHING_CARRIED);
    Ssa place = extent % lanes ? index_min(e, each.index, index_constant(e, extent - run.count))
                               : each.index;
    emit_butterflies(s, p ? p : place, p ? place : index_constant(e, 0), run);
    loop_end(e, &each);
}

static void emit_stage(const FftStage *s) {
    if (s->width == 1) {
        emit_vector_loop(s, NULL);
        return;
    }
    Loop each = loop_begin(s->e, range_to(s->e, s->count), 1, NOTHING_CARRIED);
    emit_vector_loop(s, each.index);
    loop_end(s->e, &each);
}

static Signal input_row(Emitter *e, const Kernel *kernel, const KernelFrame *frame, Ssa row) {
    Signal x = {0};
    for (int part = 0; part < kernel->exprs.count; part++) {
        const Expr *load = &kernel->exprs.items[part];
        const Affine *index = &load->access.index;
        Ssa start = element_after(e, load->dtype, frame->params[load->access.param], index->offset);
        *(part ? &x.imag : &x.real) =
            element_address(e, load->dtype, start, index_times(e, row, index->strides[0]));
        x.steps[part] = index->strides[1];
    }
    return x;
}

CpuKernel emit_fft_kernel(Emitter *e, const Kernel *kernel, const KernelFrame *frame) {
    DType dtype = kernel->params.items[0].dtype;
    Dim rows = kernel->axes[0].extent;
    int64_t n = dim_fixed(kernel->axes[1].extent), line = CACHE_LINE_BYTES / dtype_bytes(dtype);
    double cycles = kernel_flops(kernel) / (2.0 * native_lanes(e->target, dtype));
    CpuKernel result = plan_tasks(kernel, cycles, dim_max(rows));
    /* The four parts in scratch start in different sets of the cache. */
    int64_t pitch = round_up(n, line) + 5 * line;
    result.scratch_bytes = 4 * pitch * dtype_bytes(dtype);

    Range share = share_of(e, frame->task, task_count_of(e, frame, result), index_dim(e, rows), 1);
    Branch has_rows = branch_begin(e, index_less(e, share.begin, share.end), NOTHING_CARRIED);
    Loop row = loop_begin(e, share, 1, NOTHING_CARRIED);
    Ssa output = element_address(e, dtype, frame->params[0], index_times(e, row.index, 2 * n));
    int radices[MOST_STAGES], stage_count = choose_radices(n, radices);
    FftStage s = {e, dtype, .width = 1, .count = n, .to = input_row(e, kernel, frame, row.index)};
    for (int i = 0; i < stage_count; s.width *= radices[i++]) {
        bool is_last = i == stage_count - 1;
        Ssa room = element_after(e, dtype, frame->scratch, 2 * pitch * (i % 2));
        s.radix = radices[i];
        s.count /= s.radix;
        s.from = s.to;
        s.to = dense_signal(e, dtype, is_last ? output : room, is_last ? n : pitch);
        s.twiddles = is_last ? NULL : twiddles_of(&s);
        emit_stage(&s);
    }
    loop_end(e, &row);
    branch_end(e, &has_rows);
    return result;
}
