
// The tiles that the kernels of attention.cuh share: how they are fetched, multiplied and stored.

//@ Attention
// Element (batch, head, row, column) of an operand.
template <typename T> struct Strided {
    T *start;
    i64 batch_step, head_step, row_step, column_step;

    HELPER i64 offset(int row, int column) const {
        return row * row_step + column * column_step;
    }
    HELPER T &operator()(int batch, int head, int row, int column) const {
        return start[batch * batch_step + head * head_step + offset(row, column)];
    }
};

template <typename T> HELPER auto strided(T *start, i64 batch, i64 head, i64 row, i64 column) {
    return Strided<T>{start, batch, head, row, column};
}

// These and the strides are constants after inlining, unless they vary at run time.
struct Lengths {
    int queries, keys;
};

// The mask and the noise are nullptr where there is none.
template <typename T> constexpr bool is_given = true;
template <> constexpr bool is_given<decltype(nullptr)> = false;

// Added, as in PyTorch, so that it hides no score that is NaN or infinite.
HELPER float with_mask(float score, bool is_seen) {
    return score + (is_seen ? 0.0f : -INF);
}

HELPER float with_mask(float score, float bias) {
    return score + bias;
}

// Scores are kept unscaled if they can be, and the scale then joins the factor that the exponential
// needs anyway. The subtraction stays apart from that product: fused with it, the largest of very
// large scores would not give 1.
template <bool SCALES_FIRST> struct Softmax {
    float scale;

    HELPER float score(float dot) const {
        return SCALES_FIRST ? dot * scale : dot;
    }
    HELPER float weight(float score, float largest) const {
        float power, exponent = (score - largest) * (1.44269504f * (SCALES_FIRST ? 1 : scale));
        asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
        return power;
    }
};

template <typename Element, int HEADS_, int KEY_HEADS_,  int SIZE,
          int WARPS, int WARP_ROWS, int STEP_, bool CAUSAL_>
struct Attention {
    typedef Element T;
    static constexpr int HEADS = HEADS_, KEY_HEADS = KEY_HEADS_, GROUP = HEADS / KEY_HEADS;
    static constexpr int  STEP = STEP_, ROWS = WARP_ROWS * WARPS;
    // An mma makes a strip of 16 rows, of which a lane has two.
    static constexpr int STRIPS = WARP_ROWS / 16, LANE_ROWS = 2 * STRIPS;
    static constexpr bool CAUSAL = CAUSAL_;
    // A tile's rows are padded with zeros to WIDTH. The odd number of 16-byte pieces from one row
    // to the next puts eight rows in different banks.
    static constexpr int PIECE = 16 / sizeof(T), WIDTH = (SIZE + 15) / 16 * 16,
                         PITCH = WIDTH + PIECE;

    // A warp's rows by N columns. at[j][i] is in row(i), the lane's row i / 2, and in column(j, i).
    template <int N> struct Sums {
        float at[N / 8][2 * LANE_ROWS] = {};
    };
    static HELPER int row(int i) {
        return threadIdx.x % 32 / 4 + i / 2 * 8;
    }
    static HELPER int column(int j, int i) {
        return 8 * j + threadIdx.x % 4 * 2 + i % 2;
    }
    static HELPER int warp_row() {
        return threadIdx.x / 32 * WARP_ROWS;
    }

    template <int N, typename Visit> static HELPER void each(Visit visit) {
#pragma unroll
        for (int n = 0; n < N / 4 * LANE_ROWS; n++)
            visit(n / (2 * LANE_ROWS), n % (2 * LANE_ROWS));
    }

    template <typename Visit> static HELPER void each_row(Visit visit) {
#pragma unroll
        for (int r = 0; r < LANE_ROWS; r++)
            visit(r);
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

    // Under a causal mask, the blocks with the most work start first, so that short ones fill the
    // end. That is done for a run of heads at a time, whose operands stay in the cache.
    template <int HEAD_COUNT, bool LAST_FIRST>
    static HELPER BlockPosition position_of_block(int length) {
        const int parts = (length + ROWS - 1) / ROWS;
        constexpr int RUN = CAUSAL ? 128 : 1;
        const int first_head = blockIdx.x / (RUN * parts) * RUN, turn = blockIdx.x % (RUN * parts);
        const int run = min(RUN, int(gridDim.x) / parts - first_head);
        const int part = turn / run, head = first_head + turn % run;
        return {head / HEAD_COUNT, head % HEAD_COUNT,
                (LAST_FIRST ? parts - 1 - part : part) * ROWS};
    }

    // Starts to copy COUNT rows to a tile. Those past `length` become zeros. A thread keeps to one
    // column, so that its copies differ by constants.
    template <int COUNT, typename From>
    static HELPER void fetch(T *to, From from, BlockPosition position, int length) {
        constexpr int PIECES = WIDTH / PIECE, AT_ONCE = 32 * WARPS / PIECES;
        const int r = threadIdx.x / PIECES, c = threadIdx.x % PIECES * PIECE;
        const T *first = computed_once(&from(position.batch, position.head, r, c)) +
                         from.offset(position.first, 0);
#pragma unroll
        for (int turn = 0; turn < COUNT; turn += AT_ONCE) {
            const bool exists = (length % COUNT == 0 || position.first + turn + r < length) &&
                                (SIZE == WIDTH || c < SIZE);
            if ((32 * WARPS % PIECES == 0 && turn + AT_ONCE <= COUNT) || r < min(AT_ONCE, COUNT - turn))
                copy_async(to + (r * PITCH + c), exists ? first + from.offset(turn, 0) : from.start,
                           exists, turn * PITCH);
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

    // Adds the product of each strip's first operand and one second operand to 8 columns.
    static HELPER void add_to_strips(float *sums, const unsigned (&a)[STRIPS][4], const unsigned *b) {
#pragma unroll
        for (int strip = 0; strip < STRIPS; strip++)
            multiply_add<T>(sums + 4 * strip, a[strip], b);
    }

    // Each of a warp's rows of `own`, dotted with each of N rows of `other`.
    template <int N> static HELPER Sums<N> dots(const T *own, const T *other) {
        const int lane = threadIdx.x % 32;
        own += lane % 16 * PITCH + lane / 16 * PIECE;
        other += (lane / 16 * 8 + lane % 8) * PITCH + lane / 8 % 2 * PIECE;
        Sums<N> sums;
#pragma unroll 4
        for (int k = 0; k < WIDTH; k += 2 * PIECE) {
            unsigned a[STRIPS][4], b[4];
#pragma unroll
            for (int strip = 0; strip < STRIPS; strip++)
                load_operands(a[strip], own, 16 * strip * PITCH + k);
#pragma unroll
            for (int j = 0; j < N / 8; j += 2) {
                load_operands(b, other, 8 * j * PITCH + k);
                add_to_strips(sums.at[j], a, b);
                add_to_strips(sums.at[j + 1], a, b + 2);
            }
        }
        return sums;
    }

    static HELPER unsigned bf16_pair(float first, float second) {
        unsigned pair;
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
        return pair;
    }

    // The weights from column 8 * j on, as the first operand of an mma. A sum may take its terms in
    // any order, so in tf32 each lane gives the two that it has.
    static HELPER void round_weights(unsigned (&a)[STRIPS][4], const Sums<STEP> &weights, int j) {
#pragma unroll
        for (int n = 0; n < 4 * STRIPS; n++) {
            const int strip = n / 4, part = n % 4, i = 4 * strip + part % 2 * 2;
            if constexpr (sizeof(T) == 2)
                a[strip][part] = bf16_pair(weights.at[j + part / 2][i], weights.at[j + part / 2][i + 1]);
            else
                a[strip][part] = to_tf32(weights.at[j][i + part / 2]);
        }
    }

    // Adds the rows of a step's tile to each row of `sums`, by its weights.
    static HELPER void add_weighted(Sums<WIDTH> &sums, const Sums<STEP> &weights, const T *rows) {
        const int lane = threadIdx.x % 32;
#pragma unroll
        for (int k = 0; k < STEP / 8; k += PIECE / 4) {
            unsigned a[STRIPS][4], b[4];
            round_weights(a, weights, k);
#pragma unroll
            for (int j = 0; j < WIDTH / 8; j += 2) {
                if constexpr (sizeof(T) == 2)
                    load_matrices<true>(b, rows + (lane % 16 * PITCH + lane / 16 * 8),
                                        8 * k * PITCH + 8 * j);
                else
#pragma unroll
                    for (int i = 0; i < 4; i++)
                        b[i] = to_tf32(rows[column(k, i) * PITCH + 8 * (j + i / 2) + lane / 4]);
                add_to_strips(sums.at[j], a, b);
                add_to_strips(sums.at[j + 1], a, b + 2);
            }
        }
    }

    // Scales each of a lane's rows, and writes the warp's through its own rows of a tile, 16 bytes
    // a lane.
    template <typename To, typename Scale>
    static HELPER void store(To to, BlockPosition position, int length, T *own, const Sums<WIDTH> &sums, Scale scale_of) {
        each<WIDTH>([&](int j, int i) {
            const float scale = scale_of(i / 2);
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
        for (int turn = 0; turn < WARP_ROWS * PIECES; turn += 32) {
            const int piece = turn + threadIdx.x % 32, r = piece / PIECES, c = piece % PIECES * PIECE;
            const int line = position.first + warp_row() + r;
            if (r < WARP_ROWS && line < length)
                *(uint4 *)&to(position.batch, position.head, line, c) = *(uint4 *)(own + r * PITCH + c);
        }
    }

    // A warp's rows by STEP scores. Its rows are queries, or if TRANSPOSED, keys.
    template <bool TRANSPOSED> struct Corner {
        static constexpr int QUERY_COUNT = TRANSPOSED ? STEP : WARP_ROWS;
        static constexpr int KEY_COUNT = TRANSPOSED ? WARP_ROWS : STEP;
        int batch, head, first_query, first_key;
        Lengths lengths;

        HELPER int query(int j, int i) const {
            return first_query + (TRANSPOSED ? column(j, i) : row(i));
        }
        HELPER int key(int j, int i) const {
            return first_key + (TRANSPOSED ? row(i) : column(j, i));
        }

        HELPER bool sees_nothing() const {
            return first_query >= lengths.queries || first_key >= lengths.keys ||
                   (CAUSAL && first_key >= first_query + QUERY_COUNT);
        }

        template <typename S, typename Mask>
        HELPER Sums<STEP> scores(const T *own, const T *other, S softmax, Mask mask) const {
            Sums<STEP> s = dots<STEP>(own, other);
            each<STEP>([&](int j, int i) {
                s.at[j][i] = softmax.score(s.at[j][i]);
                if constexpr (is_given<Mask>)
                    s.at[j][i] = with_mask(s.at[j][i], mask(batch, head, min(query(j, i), lengths.queries - 1),
                                                   min(key(j, i), lengths.keys - 1)));
            });
            const int last_key = first_key + KEY_COUNT - 1;
            if (last_key >= lengths.keys || (CAUSAL && last_key > first_query) ||
                (TRANSPOSED && first_query + STEP > lengths.queries))
                each<STEP>([&](int j, int i) {
                    const int q = query(j, i), k = key(j, i);
                    if (k >= lengths.keys || (CAUSAL && k > q) || (TRANSPOSED && q >= lengths.queries))
                        s.at[j][i] = -INF;
                });
            return s;
        }

        // If TRANSPOSED, a lane's two columns come in one access.
        template <typename From> HELPER float number_of_query(From from, int kind, int j, int i) const {
            const float *first = &from(batch, head, kind, first_query) + column(0, 0);
            const int last = (lengths.queries - 1) / 2 * 2 - query(0, 0);
            const float2 pair = *(const float2 *)(first + (lengths.queries % STEP ? min(8 * j, last) : 8 * j));
            return i % 2 ? pair.y : pair.x;
        }

        // `x` after dropout, with the numbers that passes/decompose/random.c gives the plain form.
        template <typename Noise>
        HELPER float dropped(float x, int j, int i, double dropout, Noise noise) const {
            if constexpr (!is_given<Noise>) {
                return x;
            } else {
                const u64 element =
                    ((u64(batch) * HEADS + head) * lengths.queries + query(j, i)) * lengths.keys + key(j, i);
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
    static HELPER void walk_keys(T *tiles, BlockPosition position, Lengths lengths, Keys keys, Values values, Work work) {
        const int seen = CAUSAL ? min(lengths.keys, position.first + ROWS) : lengths.keys;
        const auto fetch_step = [&](int step, T *key_tile, T *value_tile) {
            const BlockPosition from = {position.batch, position.head / GROUP, step * STEP};
            fetch<STEP>(key_tile, keys, from, lengths.keys);
            fetch<STEP>(value_tile, values, from, lengths.keys);
        };
        walk(tiles, (seen + STEP - 1) / STEP, fetch_step,
             [&](int step, T *key_tile, T *value_tile) {
                 const Corner<false> corner = {position.batch, position.head, position.first + warp_row(),
                                               step * STEP, lengths};
                 if (!corner.sees_nothing())
                     work(corner, key_tile, value_tile);
             });
    }

    // Writes one number for each of the warp's queries. The four lanes of a row take one each.
    template <typename To>
    static HELPER void store_numbers(To to, BlockPosition position, Lengths lengths, int kind, const float (&numbers)[LANE_ROWS]) {
        const int own = threadIdx.x % 4, first = position.first + warp_row();
        float number = numbers[0];
        each_row([&](int r) { number = own == r ? numbers[r] : number; });
        if (own < LANE_ROWS && first + own / 2 * 16 < lengths.queries)
            to(position.batch, position.head, kind, first + row(2 * own)) = number;
    }
};
