/* What each device can do, and what suits it. The passes ask this, and not which device it is. */
#pragma once

#include "ir/options.h"

/* When a long sum is cut into partial sums. Zeroed, it never is. */
typedef struct {
    int64_t enough_results; /* with this many, the results alone keep the device busy */
    int64_t least_length;   /* of one partial sum */
    int64_t least_elements; /* of one piece, over all results */
    int64_t most_pieces;
} SplitLimits;

/* What a device's flash attention takes. Zeroed, it has none. */
typedef struct {
    int largest_head, head_multiple;
    /* Matmuls and a softmax are faster on shorter sequences, and train faster on fewer scores. */
    int64_t least_length, least_trained_scores;
    bool joins_gradients;   /* one kernel gives all three */
    bool takes_spelled_out; /* see `Attention` */
} FlashAttention;

typedef struct {
    /* The host's threads run its kernels, on the caller's own inputs. Otherwise they are queued. */
    bool is_host;
    /* The widest load or store that needs an aligned address; 0 if none does. */
    int aligned_vector_bytes;
    /* Neighbouring threads must touch neighbouring elements. */
    bool needs_coalescing;
    /* Independent loops, or small matmuls of one shape, can share one launch. */
    bool joins_launches;
    /* Launches that touch no common memory can run at the same time, in any order. */
    bool overlaps_launches;
    /* A concat within a concat is made in its place there, though that orders it with the rest. */
    bool nests_concats;
    /* The most arithmetic that several kernels repeat, rather than store its result. */
    int most_repeated_cost;
    bool interleaves_stores; /* two of every other element cost less in one kernel */
    bool stores_masks;       /* as bools, rather than the integers that they follow from */

    Precision precision;  /* what the operands of its float32 matmuls are rounded to */
    bool rounds_operands; /* its kernels round them to bf16 themselves, from float32 */
    Quantization quantization;
    bool has_blas;      /* a library takes the matmuls that ir/gemm.h describes */
    bool packs_weights; /* its matmuls read a weight fastest in panels of columns */
    FlashAttention flash;
    bool has_winograd;
    int longest_fft; /* that it has a kernel for */
    /* A convolution with at most this many input times output channels is faster as plain loops. */
    int thin_channel_pairs;

    /* Reductions along memory, across it, and across it with `columns.enough_results` or more. */
    SplitLimits rows, columns, wide_columns;
    /* Matmuls, and those whose inner axis is far longer than the others and outgrows the cache. */
    SplitLimits matmuls, deep_matmuls;
    bool splits_scatters;
    /* Each lookup costs a sparse update about as much as this many elements cost a dense one. */
    int lookup_cost;
    /* The kernel that makes or reads a piece of rows can sum its columns too: see AXIS_PIECE. */
    bool reduces_pieces;
    /* A second pass over a split sum's operand would go to memory, not to a cache. */
    bool prefers_one_pass_variance;
} Target;

Target target_for(Device device, const Options *options);
