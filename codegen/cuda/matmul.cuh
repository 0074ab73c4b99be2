// Matmuls of operands with any strides. It goes on from prelude.cuh, with sections of its kind.

//@ Operand
enum Fetch { ONE_BY_ONE, VECTORIZED, VECTORIZED_AND_CACHED };

// What a block holds of one operand of a matmul: 64 bytes of terms for each of its LINES, which
// are rows of the first operand or columns of the second. It lies as it does in global memory, and
// is padded against bank conflicts.
template <typename T, int LINES_, bool TERMS_ARE_DENSE, Fetch FETCH> struct Operand {
    typedef T Element;
    static constexpr int LINES = LINES_, TERMS = 64 / sizeof(T), VECTOR = 16 / sizeof(T);
    static constexpr int FAST = TERMS_ARE_DENSE ? TERMS : LINES, SLOW = LINES * TERMS / FAST;
    alignas(16) T at[SLOW][FAST + (TERMS_ARE_DENSE ? VECTOR : 8)];

    // `find(line, term)` points at an element. Those past the ends are zeros.
    template <typename Index, typename Find>
    HELPER void fetch(Find find, Index first_line, Index lines, Index first_term, Index terms) {
        constexpr int WIDTH = FETCH == ONE_BY_ONE ? 1 : VECTOR;
#pragma unroll(FETCH == ONE_BY_ONE ? 4 : 8)
        for (int round = 0; round < SLOW * FAST / WIDTH / 128; round++) {
            const int i = (round * 128 + threadIdx.x) * WIDTH, slow = i / FAST, fast = i % FAST;
            const Index line = first_line + (TERMS_ARE_DENSE ? slow : fast);
            const Index term = first_term + (TERMS_ARE_DENSE ? fast : slow);
            const bool inside = line < lines && term < terms;
            const T *from = find(line < lines ? line : 0, term < terms ? term : 0);
            if constexpr (FETCH == ONE_BY_ONE)
                at[slow][fast] = inside ? *from : 0;
            else
                copy_async<FETCH == VECTORIZED_AND_CACHED>(&at[slow][fast], from, inside);
        }
    }

    HELPER T element(int line, int term) const {
        return TERMS_ARE_DENSE ? at[line][term] : at[term][line];
    }

    // 16 lines by 32 bytes of terms. Part i is of the lines 8 * (i % 2) on, and of half i / 2.
    HELPER void load(unsigned (&parts)[4], int line, int term) const {
        const int lane = threadIdx.x % 32;
        if constexpr (sizeof(T) == 4) {
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const int l = line + i % 2 * 8 + lane / 4, t = term + i / 2 * 4 + lane % 4;
                parts[i] = to_tf32(element(l, t));
            }
        } else if constexpr (TERMS_ARE_DENSE) {
            load_matrices<false>(parts, &at[line + lane % 16][term + lane / 16 * 8]);
        } else {
            load_matrices<true>(parts,
                                &at[term + lane / 16 * 8 + lane % 8][line + lane / 8 % 2 * 8]);
        }
    }
};

//@ Quarter
// A warp's quarter of a tile of sums, in registers.
template <typename A, typename B> struct Quarter {
    static constexpr int ABREAST = A::LINES >= 4 * B::LINES ? 1 : 2;
    static constexpr int DOWN = A::LINES * ABREAST / 64, ACROSS = B::LINES / ABREAST / 8;
    const int row = threadIdx.x / 32 / ABREAST * 16 * DOWN;
    const int column = threadIdx.x / 32 % ABREAST * 8 * ACROSS;
    float sums[DOWN][ACROSS][4] = {};

    HELPER void add(const A &a, const B &b) {
#pragma unroll
        for (int term = 0; term < A::TERMS; term += A::TERMS / 2) {
            unsigned left[4], right[ACROSS / 2][4];
#pragma unroll
            for (int j = 0; j < ACROSS / 2; j++)
                b.load(right[j], column + 16 * j, term);
#pragma unroll
            for (int i = 0; i < DOWN; i++) {
                a.load(left, row + 16 * i, term);
#pragma unroll
                for (int j = 0; j < ACROSS; j++)
                    multiply_add<typename A::Element>(sums[i][j], left, right[j / 2][j % 2],
                                                      right[j / 2][j % 2 + 2]);
            }
        }
    }

    // The same sums in each thread as tensor cores leave, with no rounding of the operands.
    HELPER void add_exactly(const A &a, const B &b) {
        const int lane = threadIdx.x % 32;
#pragma unroll 4
        for (int term = 0; term < A::TERMS; term++) {
            float right[2 * ACROSS];
#pragma unroll
            for (int j = 0; j < 2 * ACROSS; j++)
                right[j] = b.element(column + j / 2 * 8 + lane % 4 * 2 + j % 2, term);
#pragma unroll
            for (int i = 0; i < 2 * DOWN; i++) {
                const float left = a.element(row + 8 * i + lane / 4, term);
#pragma unroll
                for (int j = 0; j < 2 * ACROSS; j++) {
                    float &sum = sums[i / 2][j / 2][i % 2 * 2 + j % 2];
                    sum = fmaf(left, right[j], sum);
                }
            }
        }
    }

    template <typename T, int PITCH> HELPER void spill(T (*tile)[PITCH]) const {
        const int lane = threadIdx.x % 32;
#pragma unroll
        for (int n = 0; n < DOWN * ACROSS * 2; n++) {
            const int i = n / 2 / ACROSS, j = n / 2 % ACROSS, half = n % 2;
            const float first = sums[i][j][2 * half], second = sums[i][j][2 * half + 1];
            T *place = &tile[row + 16 * i + 8 * half + lane / 4][column + 8 * j + lane % 4 * 2];
            if constexpr (sizeof(T) == 2)
                *(Vector<T, 2> *)place = {{to_bf16(first), to_bf16(second)}};
            else
                *(Vector<T, 2> *)place = {{first, second}};
        }
    }
};

//@ multiply_tile
// A block of 128 threads makes one tile of a matmul, with two fetches always under way. The sums
// leave through shared memory, so that `finish` gets WIDTH neighbours at a time.
template <typename A, typename B, bool IS_EXACT, typename T, int WIDTH, int SHARED_BYTES,
          typename Index, typename FindA, typename FindB, typename Finish>
HELPER void multiply_tile(Index row, Index column, Index rows, Index columns, Index terms,
                          FindA find_a, FindB find_b, Finish finish) {
    constexpr int STAGES = 3;
    union Shared {
        struct {
            A a;
            B b;
        } stages[STAGES];
        T sums[A::LINES][B::LINES + 8];
    };
    static_assert(sizeof(Shared) == SHARED_BYTES);
    extern __shared__ uint4 matmul_tiles[];
    Shared &shared = *(Shared *)matmul_tiles;
    Quarter<A, B> quarter;
    const Index steps = (terms + A::TERMS - 1) / A::TERMS;
#pragma unroll 1
    for (Index ahead = 0; ahead < steps + STAGES - 1; ahead++) {
        const Index step = ahead - (STAGES - 1);
        await_copies<STAGES - 2>();
        __syncthreads();
        if (ahead < steps) {
            shared.stages[ahead % STAGES].a.fetch(find_a, row, rows, ahead * A::TERMS, terms);
            shared.stages[ahead % STAGES].b.fetch(find_b, column, columns, ahead * A::TERMS, terms);
        }
        commit_copies();
        if (step < 0)
            continue;
        const auto &stage = shared.stages[step % STAGES];
        if constexpr (IS_EXACT)
            quarter.add_exactly(stage.a, stage.b);
        else
            quarter.add(stage.a, stage.b);
    }
    __syncthreads();
    quarter.spill(shared.sums);
    __syncthreads();
    for (int i = threadIdx.x * WIDTH; i < A::LINES * B::LINES; i += 128 * WIDTH) {
        const int down = i / B::LINES, across = i % B::LINES;
        if (row + down < rows && column + across < columns)
            finish(row + down, column + across,
                   *(const Vector<T, WIDTH> *)&shared.sums[down][across]);
    }
}
