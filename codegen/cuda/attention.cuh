
// Attention that never stores its scores, after Dao et al., "FlashAttention" (2022). This file
// continues prelude.cuh. A block owns 16 rows a warp of one sequence, and walks along the other a
// step at a time. Nothing is added atomically, so the gradients take one kernel for each sequence.

//@ Attention
// Element (batch, head, row, column) of an operand.
template <typename T, i64 BATCH, i64 HEAD, i64 ROW, i64 COLUMN> struct Strided {
    T *start;
    HELPER T &operator()(int batch, int head, int row, int column) const {
        return start[batch * BATCH + head * HEAD + row * ROW + column * COLUMN];
    }
};

template <i64 BATCH, i64 HEAD, i64 ROW, i64 COLUMN, typename T> HELPER auto strided(T *start) {
    return Strided<T, BATCH, HEAD, ROW, COLUMN>{start};
}

// The mask and the noise are nullptr where there is none.
template <typename T> constexpr bool is_given = true;
template <> constexpr bool is_given<decltype(nullptr)> = false;

HELPER float with_mask(float score, bool is_seen) {
    return is_seen ? score : -INF;
}

HELPER float with_mask(float score, float bias) {
    return score + bias;
}

HELPER float quick_exp(float x) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * 1.44269504f));
    return power;
}

template <typename Element, int HEADS_, int KEY_HEADS_, int QUERIES_, int KEYS_, int SIZE,
          int WARPS, int STEP_, bool CAUSAL_>
struct Attention {
    typedef Element T;
    static constexpr int HEADS = HEADS_, KEY_HEADS = KEY_HEADS_, GROUP = HEADS / KEY_HEADS;
    static constexpr int QUERIES = QUERIES_, KEYS = KEYS_, STEP = STEP_, ROWS = 16 * WARPS;
    static constexpr bool CAUSAL = CAUSAL_;
    // A tile's rows are padded with zeros to WIDTH. The odd number of 16-byte pieces from one row
    // to the next puts eight rows in different banks.
    static constexpr int PIECE = 16 / sizeof(T), WIDTH = (SIZE + 15) / 16 * 16,
                         PITCH = WIDTH + PIECE;

    // 16 rows by N columns over a warp. at[j][i] is in row(i) and column(j, i).
    template <int N> struct Sums {
        float at[N / 8][4] = {};
    };
    static HELPER int row(int i) {
        return threadIdx.x % 32 / 4 + i / 2 * 8;
    }
    static HELPER int column(int j, int i) {
        return 8 * j + threadIdx.x % 4 * 2 + i % 2;
    }
    static HELPER int warp_row() {
        return threadIdx.x / 32 * 16;
    }

    template <int N, typename Visit> static HELPER void each(Visit visit) {
#pragma unroll
        for (int position = 0; position < N / 2; position++)
            visit(position / 4, position % 4);
    }

    // Over the four lanes that share a row.
    static HELPER float row_max(float x) {
        x = fmaxf(x, __shfl_xor_sync(~0u, x, 1));
        return fmaxf(x, __shfl_xor_sync(~0u, x, 2));
    }

    static HELPER float row_sum(float x) {
        x += __shfl_xor_sync(~0u, x, 1);
        return x + __shfl_xor_sync(~0u, x, 2);
    }

    // Shared memory, from this row on.
    static HELPER T *tile(int first_row) {
        extern __shared__ uint4 attention_tiles[];
        return (T *)attention_tiles + first_row * PITCH;
    }

    struct BlockPosition {
        int batch, head, first;
    };

    // Under a causal mask, the blocks with the most work start first.
    template <int HEAD_COUNT, int LENGTH, bool LAST_FIRST> static HELPER BlockPosition position_of_block() {
        constexpr int PARTS = (LENGTH + ROWS - 1) / ROWS;
        const int part = blockIdx.x % PARTS, head = blockIdx.x / PARTS;
        return {head / HEAD_COUNT, head % HEAD_COUNT,
                (LAST_FIRST ? PARTS - 1 - part : part) * ROWS};
    }

    // Starts to copy COUNT rows to a tile. Those past LENGTH become zeros.
    template <int COUNT, int LENGTH, typename From>
    static HELPER void fetch(T *to, From from, BlockPosition position) {
        constexpr int PIECES = WIDTH / PIECE, ALL = COUNT * PIECES;
#pragma unroll
        for (int turn = 0; turn < ALL; turn += 32 * WARPS) {
            const int piece = turn + threadIdx.x, r = piece / PIECES, c = piece % PIECES * PIECE;
            const bool exists =
                (LENGTH % COUNT == 0 || position.first + r < LENGTH) && (SIZE == WIDTH || c < SIZE);
            if (ALL % (32 * WARPS) == 0 || piece < ALL)
                copy_async(to + r * PITCH + c,
                           exists ? &from(position.batch, position.head, position.first + r, c) : from.start,
                           exists);
        }
    }

    static HELPER void await_tiles() {
        commit_copies();
        await_copies<0>();
        __syncthreads();
    }

    // Works on each step's pair of tiles, while the next pair arrives.
    template <typename Fetch, typename Work>
    static HELPER void walk(T *tiles, int steps, Fetch fetch_step, Work work) {
        const auto pair = [&](int step) { return tiles + step % 2 * 2 * STEP * PITCH; };
        if (steps > 0)
            fetch_step(0, pair(0), pair(0) + STEP * PITCH);
        await_tiles();
#pragma unroll 1
        for (int step = 0; step < steps; step++) {
            if (step + 1 < steps)
                fetch_step(step + 1, pair(step + 1), pair(step + 1) + STEP * PITCH);
            work(step, pair(step), pair(step) + STEP * PITCH);
            await_tiles();
        }
    }

    static HELPER void load_rounded(unsigned (&parts)[4], const T *row_start) {
        load_matrices<false>(parts, row_start);
        if constexpr (sizeof(T) == 4)
            for (unsigned &part : parts)
                part = to_tf32(__uint_as_float(part));
    }

    // Each of 16 rows of `own`, dotted with each of N rows of `other`.
    template <int N> static HELPER Sums<N> dots(const T *own, const T *other) {
        const int lane = threadIdx.x % 32;
        Sums<N> sums;
#pragma unroll 4
        for (int k = 0; k < WIDTH; k += 2 * PIECE) {
            unsigned a[4], b[4];
            load_rounded(a, own + lane % 16 * PITCH + k + lane / 16 * PIECE);
#pragma unroll
            for (int j = 0; j < N / 8; j += 2) {
                load_rounded(b, other + (8 * j + lane / 16 * 8 + lane % 8) * PITCH + k +
                                    lane / 8 % 2 * PIECE);
                multiply_add<T>(sums.at[j], a, b[0], b[1]);
                multiply_add<T>(sums.at[j + 1], a, b[2], b[3]);
            }
        }
        return sums;
    }

    static HELPER unsigned bf16_pair(float first, float second) {
        unsigned pair;
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
        return pair;
    }

    // Adds the rows of a step's tile to each row of `sums`, by its weights.
    static HELPER void add_weighted(Sums<WIDTH> &sums, const Sums<STEP> &weights, const T *rows) {
        const int lane = threadIdx.x % 32;
#pragma unroll
        for (int k = 0; k < STEP / 8; k += PIECE / 4) {
            const float *w = weights.at[k];
            if constexpr (sizeof(T) == 2) {
                const float *next = weights.at[k + 1];
                unsigned b[4], a[4] = {bf16_pair(w[0], w[1]), bf16_pair(w[2], w[3]),
                                       bf16_pair(next[0], next[1]), bf16_pair(next[2], next[3])};
#pragma unroll
                for (int j = 0; j < WIDTH / 8; j += 2) {
                    load_matrices<true>(b,
                                        rows + (8 * k + lane % 16) * PITCH + 8 * j + lane / 16 * 8);
                    multiply_add<T>(sums.at[j], a, b[0], b[1]);
                    multiply_add<T>(sums.at[j + 1], a, b[2], b[3]);
                }
            } else {
                // A sum may take its terms in any order, so each lane gives the two that it has.
                unsigned a[4] = {to_tf32(w[0]), to_tf32(w[2]), to_tf32(w[1]), to_tf32(w[3])};
                const T *b = rows + column(k, 0) * PITCH + lane / 4;
#pragma unroll
                for (int j = 0; j < WIDTH / 8; j++)
                    multiply_add<T>(sums.at[j], a, to_tf32(b[8 * j]), to_tf32(b[8 * j + PITCH]));
            }
        }
    }

    // Scales a warp's rows, and writes them through its own rows of a tile, 16 bytes a lane.
    template <int LENGTH, typename To>
    static HELPER void store(To to, BlockPosition position, T *own, const Sums<WIDTH> &sums, float upper_scale,
                             float lower_scale) {
        each<WIDTH>([&](int j, int i) {
            const float scale = i < 2 ? upper_scale : lower_scale;
            const float first = sums.at[j][i] * scale, second = sums.at[j][i | 1] * scale;
            T *pair = own + row(i) * PITCH + column(j, i);
            if (i % 2 == 0 && sizeof(T) == 2)
                *(unsigned *)pair = bf16_pair(first, second);
            else if (i % 2 == 0)
                *(float2 *)pair = {first, second};
        });
        __syncwarp();
        constexpr int PIECES = SIZE / PIECE;
#pragma unroll
        for (int turn = 0; turn < 16 * PIECES; turn += 32) {
            const int piece = turn + threadIdx.x % 32, r = piece / PIECES,
                      c = piece % PIECES * PIECE;
            const int line = position.first + warp_row() + r;
            if (r < 16 && line < LENGTH)
                *(uint4 *)&to(position.batch, position.head, line, c) =
                    *(uint4 *)(own + r * PITCH + c);
        }
    }

    // A warp's 16 by STEP scores. Its rows are queries, or if TURNED, keys.
    template <bool TURNED> struct Corner {
        int batch, head, first_query, first_key;

        HELPER int query(int j, int i) const {
            return first_query + (TURNED ? column(j, i) : row(i));
        }
        HELPER int key(int j, int i) const {
            return first_key + (TURNED ? row(i) : column(j, i));
        }

        HELPER bool sees_nothing() const {
            return first_query >= QUERIES || first_key >= KEYS ||
                   (CAUSAL && first_key >= first_query + (TURNED ? STEP : 16));
        }

        template <typename Mask>
        HELPER Sums<STEP> scores(const T *own, const T *other, float scale, Mask mask) const {
            Sums<STEP> s = dots<STEP>(own, other);
            each<STEP>([&](int j, int i) {
                s.at[j][i] *= scale;
                if constexpr (is_given<Mask>)
                    s.at[j][i] =
                        with_mask(s.at[j][i], mask(batch, head, min(query(j, i), QUERIES - 1),
                                                   min(key(j, i), KEYS - 1)));
            });
            const int last_key = first_key + (TURNED ? 16 : STEP) - 1;
            if (last_key >= KEYS || (CAUSAL && last_key > first_query) ||
                (TURNED && first_query + STEP > QUERIES))
                each<STEP>([&](int j, int i) {
                    const int q = query(j, i), k = key(j, i);
                    if (k >= KEYS || (CAUSAL && k > q) || (TURNED && q >= QUERIES))
                        s.at[j][i] = -INF;
                });
            return s;
        }

        // If TURNED, a lane's two columns come in one access.
        template <typename From>
        HELPER float number_of_query(From from, int kind, int j, int i) const {
            const int even = min(query(j, 0), (QUERIES - 1) / 2 * 2);
            const float2 pair = *(const float2 *)&from(batch, head, kind, even);
            return i % 2 ? pair.y : pair.x;
        }

        // `x` after dropout, with the numbers that passes/decompose/random.c gives the plain form.
        template <typename Noise>
        HELPER float dropped(float x, int j, int i, double dropout, Noise noise) const {
            if constexpr (!is_given<Noise>) {
                return x;
            } else {
                const u64 element =
                    ((u64(batch) * HEADS + head) * QUERIES + query(j, i)) * KEYS + key(j, i);
                unsigned bits = unsigned(element) + unsigned(*noise);
                bits = (bits ^ bits >> 16) * 0x85ebca6bu;
                bits = ((bits ^ bits >> 13) + unsigned(*noise >> 32) + unsigned(element >> 32)) *
                       0xc2b2ae35u;
                bits = (bits ^ bits >> 16) * 0x9e3779b1u;
                return x * (float(bits >> 8) * 0x1p-24f >= float(dropout) ? float(1 / (1 - dropout))
                                                                          : 0);
            }
        }
    };

    // The walk of a block of queries along the keys that it can see.
    template <typename Keys, typename Values, typename Work>
    static HELPER void walk_keys(T *tiles, BlockPosition position, Keys keys, Values values, Work work) {
        const int seen = CAUSAL ? min(KEYS, position.first + ROWS) : KEYS;
        const auto fetch_step = [&](int step, T *key_tile, T *value_tile) {
            const BlockPosition from = {position.batch, position.head / GROUP, step * STEP};
            fetch<STEP, KEYS>(key_tile, keys, from);
            fetch<STEP, KEYS>(value_tile, values, from);
        };
        walk(tiles, (seen + STEP - 1) / STEP, fetch_step,
             [&](int step, T *key_tile, T *value_tile) {
                 const Corner<false> corner = {position.batch, position.head, position.first + warp_row(),
                                               step * STEP};
                 if (!corner.sees_nothing())
                     work(corner, key_tile, value_tile);
             });
    }

    // Writes one number for each of the warp's queries, of which a lane has row(0) and row(2).
    template <typename To>
    static HELPER void store_numbers(To to, BlockPosition position, int kind, const float (&numbers)[2]) {
        const int half = threadIdx.x % 4, first = position.first + warp_row();
        if (half < 2 && first < QUERIES)
            to(position.batch, position.head, kind, first + row(2 * half)) =
                half ? numbers[1] : numbers[0];
    }
};

//@ attend
// The running sums are kept relative to the largest score so far, or to 0 while that is -inf.
template <typename A, typename Q, typename K, typename V, typename Mask, typename Noise, typename O,
          typename Statistics>
HELPER void attend(float scale, double dropout, Q queries, K keys, V values, Mask mask, Noise noise,
                   O output, Statistics statistics) {
    typedef typename A::T T;
    const auto position = A::template position_of_block<A::HEADS, A::QUERIES, A::CAUSAL>();
    const auto own = A::tile(A::warp_row());
    A::template fetch<A::ROWS, A::QUERIES>(A::tile(0), queries, position);
    typename A::template Sums<A::WIDTH> sums;
    float largest[2] = {-INF, -INF}, base[2] = {}, total[2] = {};
    const auto work = [&](typename A::template Corner<false> corner, T *key_tile, T *value_tile) {
        auto s = corner.scores(own, key_tile, scale, mask);
        float fade[2] = {largest[0], largest[1]};
        A::template each<A::STEP>(
            [&](int j, int i) { largest[i / 2] = fmaxf(largest[i / 2], s.at[j][i]); });
        for (int half = 0; half < 2; half++) {
            largest[half] = A::row_max(largest[half]);
            base[half] = largest[half] == -INF ? 0 : largest[half];
            fade[half] = quick_exp(fade[half] - base[half]);
            total[half] *= fade[half];
        }
        A::template each<A::WIDTH>([&](int j, int i) { sums.at[j][i] *= fade[i / 2]; });
        A::template each<A::STEP>([&](int j, int i) {
            const float weight = quick_exp(s.at[j][i] - base[i / 2]);
            total[i / 2] += weight;
            s.at[j][i] = corner.dropped(weight, j, i, dropout, noise);
        });
        A::add_weighted(sums, s, value_tile);
    };
    A::walk_keys(A::tile(A::ROWS), position, keys, values, work);
    for (float &sum : total) {
        sum = A::row_sum(sum);
        sum = sum == 0 ? 0 : 1 / sum;
    }
    // These two stay apart: beside a mask of -1e9, a logarithm of the sum would be lost.
    A::store_numbers(statistics, position, 0, base);
    A::store_numbers(statistics, position, 1, total);
    A::template store<A::QUERIES>(output, position, own, sums, total[0], total[1]);
}

//@ attend_query_grad
// With weights p, and d = output . its gradient, a score's gradient is p (p's gradient - d).
template <typename A, typename Q, typename K, typename V, typename Mask, typename Noise, typename G,
          typename Statistics, typename O, typename Result, typename Dots>
HELPER void attend_query_grad(float scale, double dropout, Q queries, K keys, V values, Mask mask,
                              Noise noise, G output_grad, Statistics statistics, O output,
                              Result query_grad, Dots output_dots) {
    typedef typename A::T T;
    const auto position = A::template position_of_block<A::HEADS, A::QUERIES, A::CAUSAL>();
    const auto own = A::tile(A::warp_row()), own_grad = A::tile(A::ROWS + A::warp_row());
    A::template fetch<A::ROWS, A::QUERIES>(A::tile(0), queries, position);
    A::template fetch<A::ROWS, A::QUERIES>(A::tile(A::ROWS), output_grad, position);
    A::template fetch<A::ROWS, A::QUERIES>(A::tile(2 * A::ROWS), output, position);
    A::await_tiles();

    // d is a diagonal of the same matmul as p's gradient, so the two cancel where they should.
    const auto square = A::template dots<16>(own_grad, A::tile(2 * A::ROWS + A::warp_row()));
    float base[2], share[2], dot[2];
    for (int half = 0; half < 2; half++) {
        const int r = A::row(0),
                  query = min(position.first + A::warp_row() + 8 * half + r, A::QUERIES - 1);
        const float *pair = square.at[half] + 2 * half;
        dot[half] = __shfl_sync(~0u, r % 2 ? pair[1] : pair[0], 4 * r + r / 2);
        base[half] = statistics(position.batch, position.head, 0, query);
        share[half] = statistics(position.batch, position.head, 1, query);
    }
    A::store_numbers(output_dots, position, 0, dot);
    __syncthreads();

    typename A::template Sums<A::WIDTH> sums;
    const auto work = [&](typename A::template Corner<false> corner, T *key_tile, T *value_tile) {
        auto s = corner.scores(own, key_tile, scale, mask);
        const auto weight_grads = A::template dots<A::STEP>(own_grad, value_tile);
        A::template each<A::STEP>([&](int j, int i) {
            const float weight_grad = corner.dropped(weight_grads.at[j][i], j, i, dropout, noise);
            s.at[j][i] =
                quick_exp(s.at[j][i] - base[i / 2]) * share[i / 2] * (weight_grad - dot[i / 2]);
        });
        A::add_weighted(sums, s, key_tile);
    };
    A::walk_keys(A::tile(2 * A::ROWS), position, keys, values, work);
    A::template store<A::QUERIES>(query_grad, position, own, sums, scale, scale);
}

//@ attend_key_grad
// A block of keys walks along the queries that see it, in each head of its group.
template <typename A, typename Q, typename K, typename V, typename Mask, typename Noise, typename G,
          typename Statistics, typename Dots, typename KeyGrad, typename ValueGrad>
HELPER void attend_key_grad(float scale, double dropout, Q queries, K keys, V values, Mask mask,
                            Noise noise, G output_grad, Statistics statistics, Dots output_dots,
                            KeyGrad key_grad, ValueGrad value_grad) {
    typedef typename A::T T;
    const auto position = A::template position_of_block<A::KEY_HEADS, A::KEYS, false>();
    const auto own = A::tile(A::warp_row()), own_values = A::tile(A::ROWS + A::warp_row());
    A::template fetch<A::ROWS, A::KEYS>(A::tile(0), keys, position);
    A::template fetch<A::ROWS, A::KEYS>(A::tile(A::ROWS), values, position);

    const int skipped = A::CAUSAL ? position.first / A::STEP : 0;
    const int steps = (A::QUERIES + A::STEP - 1) / A::STEP - skipped;
    const auto place_of_step = [&](int step) {
        return typename A::BlockPosition{position.batch, position.head * A::GROUP + step % A::GROUP,
                                 (skipped + step / A::GROUP) * A::STEP};
    };
    const auto fetch_step = [&](int step, T *query_tile, T *grad_tile) {
        A::template fetch<A::STEP, A::QUERIES>(query_tile, queries, place_of_step(step));
        A::template fetch<A::STEP, A::QUERIES>(grad_tile, output_grad, place_of_step(step));
    };
    typename A::template Sums<A::WIDTH> key_sums, value_sums;
    const auto work = [&](int step, T *query_tile, T *grad_tile) {
        const auto from = place_of_step(step);
        const typename A::template Corner<true> corner = {from.batch, from.head, from.first,
                                                          position.first + A::warp_row()};
        if (corner.sees_nothing())
            return;
        auto s = corner.scores(own, query_tile, scale, mask);
        auto grads = A::template dots<A::STEP>(own_values, grad_tile);
        A::template each<A::STEP>([&](int j, int i) {
            const float base = corner.number_of_query(statistics, 0, j, i);
            const float weight =
                quick_exp(s.at[j][i] - base) * corner.number_of_query(statistics, 1, j, i);
            const float weight_grad = corner.dropped(grads.at[j][i], j, i, dropout, noise);
            s.at[j][i] = corner.dropped(weight, j, i, dropout, noise);
            grads.at[j][i] = weight * (weight_grad - corner.number_of_query(output_dots, 0, j, i));
        });
        A::add_weighted(value_sums, s, grad_tile);
        A::add_weighted(key_sums, grads, query_tile);
    };
    A::walk(A::tile(2 * A::ROWS), steps * A::GROUP, fetch_step, work);
    A::template store<A::KEYS>(key_grad, position, own, key_sums, scale, scale);
    A::template store<A::KEYS>(value_grad, position, own_values, value_sums, 1, 1);
}
