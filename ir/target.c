#include "ir/target.h"

static const Target cpu = {
    .is_host = true,
    .most_repeated_cost = 7,
    .interleaves_stores = true,
    .packs_weights = true,
    .flash = {.largest_head = 512,
              .head_multiple = 1,
              .least_length = 32,
              .least_trained_scores = 1 << 21,
              .joins_gradients = true,
              .takes_spelled_out = true},
    .has_winograd = true,
    .longest_fft = 1 << 16,
    .rows = {16, 8192, 16384, 256},
    .columns = {1024, 64, 4096, 256},
    /* A piece has no more rows than a prefetcher can follow. */
    .wide_columns = {INT64_MAX, 16, 1 << 17, 256},
    .matmuls = {1 << 15, 256, 1 << 18, 16},
    /* Tasks that cut the result would each fetch and pack the same large operand. */
    .deep_matmuls = {1 << 22, 1024, 1 << 18, 4},
    .lookup_cost = 256,
};

static const Target gpu = {
    .aligned_vector_bytes = 16,
    .needs_coalescing = true,
    .joins_launches = true,
    .overlaps_launches = true,
    .nests_concats = true,
    .most_repeated_cost = 36, /* arithmetic is nearly free beside memory */
    .stores_masks = true,
    .has_blas = true,
    .thin_channel_pairs = 12,
    .rows = {128, 4096, 4096, 1024},
    .columns = {32768, 128, 4096, 512},
    .matmuls = {1 << 21, 512, 1 << 20, 256},
    .splits_scatters = true,
    .lookup_cost = 16384, /* sorts and scatters take a few threads */
    .reduces_pieces = true,
    .prefers_one_pass_variance = true,
};

Target target_for(Device device, const Options *options) {
    Target target = device_is_gpu(device) ? gpu : cpu;
    target.quantization = options->quantization;
    if (target.is_host) {
        target.rounds_operands = options->cpu_precision == CPU_PRECISION_BF16;
        /* Winograd would round sums of taps and of pixels, in place of the operands. */
        target.has_winograd = !target.rounds_operands && !target.quantization;
        return target;
    }
    target.precision = options->precision;
    /* It needs tensor cores, and rows of whole 16-byte pieces. */
    if (options->precision != PRECISION_FP32)
        target.flash = (FlashAttention){.largest_head = 128, .head_multiple = 8};
    return target;
}
