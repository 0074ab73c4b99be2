/* The blocked loops of a matmul. matmul.c includes this once for each ELEMENT. */

#define TILE_ROWS ((int)(TILE_BYTES / sizeof(ELEMENT)))

/* Lays `count` lines of `depth` elements side by side, and pads them with zeros to `width`. */
static inline void NAMED(pack)(ELEMENT *panel, int width, const ELEMENT *from, int64_t line_step,
                               int64_t count, int64_t depth_step, int64_t depth,
                               Precision precision) {
    if (count < width)
        memset(panel, 0, (size_t)(depth * width) * sizeof *panel);
    for (int64_t k = 0; k < depth; k++)
        for (int64_t i = 0; i < MIN(count, width); i++)
            panel[k * width + i] = from[i * line_step + k * depth_step];
    if (precision == MATMUL_TF32 || precision == MATMUL_BF16)
        for (int64_t i = 0; i < depth * width; i++)
            panel[i] = NARROWED(panel[i], precision);
}

static void NAMED(add_tile)(const ELEMENT *a, const ELEMENT *b, int64_t depth, ELEMENT alpha,
                            ELEMENT *c, int64_t leading, int64_t rows, int64_t columns) {
    ELEMENT sums[TILE_COLUMNS][TILE_ROWS] = {0};
    for (int64_t k = 0; k < depth; k++)
#pragma GCC unroll 4
        for (int j = 0; j < TILE_COLUMNS; j++)
#pragma GCC unroll 16
            for (int i = 0; i < TILE_ROWS; i++)
                sums[j][i] =
                    MULTIPLY_ADD(a[k * TILE_ROWS + i], b[k * TILE_COLUMNS + j], sums[j][i]);
    rows = MIN(rows, TILE_ROWS);
    for (int64_t j = 0; j < MIN(columns, TILE_COLUMNS); j++)
#pragma omp simd
        for (int64_t i = 0; i < rows; i++)
            c[j * leading + i] += alpha * sums[j][i];
}

static void NAMED(multiply)(const Matmul *matmul, View a, View b, View c, int64_t depth) {
    static ELEMENT a_panel[BLOCK_DEPTH * TILE_ROWS], b_panels[BLOCK_DEPTH * BLOCK_COLUMNS];
    const ELEMENT *a_data = a.data, *b_data = b.data, beta = (ELEMENT)matmul->beta;
    ELEMENT *c_data = c.data;
    int64_t rows = matmul->c.rows, columns = matmul->c.columns;
    for (int64_t j = 0; j < columns; j++)
#pragma omp simd
        for (int64_t i = 0; i < rows; i++)
            c_data[j * c.across + i] = beta == 0 ? 0 : beta * c_data[j * c.across + i];

    for (int64_t k = 0; k < depth; k += BLOCK_DEPTH)
        for (int64_t first = 0; first < columns; first += BLOCK_COLUMNS) {
            int64_t part = MIN(BLOCK_DEPTH, depth - k), end = MIN(first + BLOCK_COLUMNS, columns);
            for (int64_t j = first; j < end; j += TILE_COLUMNS)
                NAMED(pack)(b_panels + (j - first) * part, TILE_COLUMNS,
                            b_data + k * b.down + j * b.across, b.across, end - j, b.down, part,
                            matmul->precision);
            for (int64_t i = 0; i < rows; i += TILE_ROWS) {
                NAMED(pack)(a_panel, TILE_ROWS, a_data + i * a.down + k * a.across, a.down,
                            rows - i, a.across, part, matmul->precision);
                for (int64_t j = first; j < end; j += TILE_COLUMNS)
                    NAMED(add_tile)(a_panel, b_panels + (j - first) * part, part,
                                    (ELEMENT)matmul->alpha, c_data + j * c.across + i, c.across,
                                    rows - i, end - j);
            }
        }
}

#undef TILE_ROWS
#undef ELEMENT
#undef NAMED
#undef NARROWED
#undef MULTIPLY_ADD
