// Matmuls of operands with any strides. It goes on from prelude.cuh, with sections of its kind.

//@ Operand
// What a block holds of one operand of a matmul: 64 bytes of terms for each of its LINES, which
// are rows of the first operand or columns of the second. It lies as it does in global memory, and
// is padded against bank conflicts.
template <typename T, int LINES_, bool TERMS_ARE_DENSE_> struct Operand {
    typedef T Element;
    static constexpr bool TERMS_ARE_DENSE = TERMS_ARE_DENSE_;
    static constexpr int LINES = LINES_, TERMS = 64 / sizeof(T), VECTOR = 16 / sizeof(T);
    static constexpr int FAST = TERMS_ARE_DENSE ? TERMS : LINES, SLOW = LINES * TERMS / FAST;
    alignas(16) T at[SLOW][FAST + (TERMS_ARE_DENSE ? VECTOR : 8)];

    HELPER T element(int line, int term) const {
        return TERMS_ARE_DENSE ? at[line][term] : at[term][line];
    }

    // 16 lines by 32 bytes of terms, as four parts of 8 lines by 16 bytes. They come in the order
    // that mma takes them, which for its second operand has both halves of a line side by side.
    template <bool IS_SECOND> HELPER void load(unsigned (&parts)[4], int line, int term) const {
        const int lane = threadIdx.x % 32;
        const auto line_of = [=](int part) { return line + (IS_SECOND ? part / 2 : part % 2) * 8; };
        const auto term_of = [=](int part) {
            return term + (IS_SECOND ? part % 2 : part / 2) * VECTOR;
        };
        if constexpr (TERMS_ARE_DENSE) {
            load_operands<T>(parts, &at[line_of(lane / 8) + lane % 8][term_of(lane / 8)]);
        } else if constexpr (sizeof(T) == 2) {
            load_matrices<true>(parts, &at[term_of(lane / 8) + lane % 8][line_of(lane / 8)]);
        } else {
#pragma unroll
            for (int i = 0; i < 4; i++)
                parts[i] = to_tf32(element(line_of(i) + lane / 4, term_of(i) + lane % 4));
        }
    }
};

//@ fetcher
enum Fetch { ONE_BY_ONE, VECTORIZED, VECTORIZED_AND_CACHED };

// Gives a function that fetches an Operand from some term on. An element lies at `start`, plus the
// offsets of its line and of its term. Terms past the end are zeros. Lines past the end repeat the
// first, as their sums are dropped.
//
// Offsets take divisions, so a thread finds those of its lines once. If STEPS_ARE_ALIKE, the terms
// of every step lie as those of the first do, and one offset a step serves all of its copies.
template <typename Tile, Fetch FETCH, bool STEPS_ARE_ALIKE, typename Index, typename OfLine,
          typename OfTerm>
HELPER auto fetcher(const typename Tile::Element *start, Index first_line, Index lines, Index terms,
                    OfLine of_line, OfTerm of_term) {
    constexpr int WIDTH = FETCH == ONE_BY_ONE ? 1 : Tile::VECTOR;
    constexpr int COPIES = Tile::SLOW * Tile::FAST / WIDTH / 128;
    struct Copy {
        int slow, fast, line, term;
    };
    const auto copy_of = [](int number) {
        const unsigned own = threadIdx.x * WIDTH, earlier = number * 128 * WIDTH;
        const int slow = own / Tile::FAST + earlier / Tile::FAST;
        const int fast = own % Tile::FAST + earlier % Tile::FAST;
        return Tile::TERMS_ARE_DENSE ? Copy{slow, fast, slow, fast} : Copy{slow, fast, fast, slow};
    };
    const auto source_of = [=](Copy copy) {
        const Index line = first_line + copy.line;
        return start + (of_line(lines % Tile::LINES == 0 || line < lines ? line : 0) +
               (STEPS_ARE_ALIKE ? of_term(copy.term) : 0));
    };
    // Copies of one element are too many to keep an address for each.
    const typename Tile::Element *sources[FETCH == ONE_BY_ONE ? 1 : COPIES] = {};
    if constexpr (FETCH != ONE_BY_ONE)
#pragma unroll
        for (int number = 0; number < COPIES; number++)
            sources[number] = computed_once(source_of(copy_of(number)));

    return [=](Tile &tile, Index first_term) {
#pragma unroll(FETCH == ONE_BY_ONE ? 4 : COPIES)
        for (int number = 0; number < COPIES; number++) {
            const Copy copy = copy_of(number);
            const bool inside = terms % Tile::TERMS == 0 || first_term + copy.term < terms;
            const Index offset = of_term(first_term + (STEPS_ARE_ALIKE ? 0 : copy.term));
            auto &to = tile.at[copy.slow][copy.fast];
            if constexpr (FETCH == ONE_BY_ONE)
                to = inside ? source_of(copy)[offset] : 0;
            else
                copy_async<FETCH == VECTORIZED_AND_CACHED>(
                    &to, inside ? sources[number] + offset : start, inside);
        }
    };
}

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
                b.template load<true>(right[j], column + 16 * j, term);
#pragma unroll
            for (int i = 0; i < DOWN; i++) {
                a.template load<false>(left, row + 16 * i, term);
#pragma unroll
                for (int j = 0; j < ACROSS; j++)
                    multiply_add<typename A::Element>(sums[i][j], left, &right[j / 2][j % 2 * 2]);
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
// A block of 128 threads makes one tile of a matmul, with two fetches always under way. It gives the
// rows of the sums in shared memory, from where an epilogue can take several neighbours at a time.
template <typename A, typename B, bool IS_EXACT, typename T, int SHARED_BYTES, typename Index,
          typename FetchA, typename FetchB>
HELPER auto multiply_tile(Index terms, FetchA fetch_a, FetchB fetch_b) {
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
    const auto fetch = [&](Index step, int stage) {
        if (step < steps) {
            fetch_a(shared.stages[stage].a, step * A::TERMS);
            fetch_b(shared.stages[stage].b, step * A::TERMS);
        }
        commit_copies();
    };
#pragma unroll 1
    for (int step = 0; step < STAGES - 1; step++)
        fetch(step, step);
    int current = 0, spent = STAGES - 1;
#pragma unroll 1
    for (Index step = 0; step < steps; step++) {
        await_copies<STAGES - 2>();
        __syncthreads();
        fetch(step + STAGES - 1, spent);
        const auto &stage = shared.stages[current];
        if constexpr (IS_EXACT)
            quarter.add_exactly(stage.a, stage.b);
        else
            quarter.add(stage.a, stage.b);
        spent = current;
        current = current == STAGES - 1 ? 0 : current + 1;
    }
    __syncthreads();
    quarter.spill(shared.sums);
    __syncthreads();
    return shared.sums;
}

//@ finish_tile
// Calls `finish` with each WIDTH neighbours of a tile's sums that lie within the result.
template <int ROWS, int COLUMNS, int WIDTH, typename Index, typename T, int PITCH, typename Finish>
HELPER void finish_tile(T (*sums)[PITCH], Index row, Index column, Index rows, Index columns,
                        Finish finish) {
    for (int i = threadIdx.x * WIDTH; i < ROWS * COLUMNS; i += 128 * WIDTH) {
        const int down = i / COLUMNS, across = i % COLUMNS;
        if (row + down < rows && column + across < columns)
            finish(row + down, column + across, *(const Vector<T, WIDTH> *)&sums[down][across]);
    }
}
