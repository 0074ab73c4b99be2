
// Attention that never stores its scores, after Dao et al., "FlashAttention" (2022). This file
// continues attention_tiles.cuh. A block owns 16 or 32 rows a warp of one sequence, and walks along the
// other a step at a time. Nothing is added atomically, so the gradients take one kernel for each
// sequence.

//@ attend
// The running sums are kept relative to the largest score so far, or to 0 while that is -inf.
template <typename A, typename S, typename Q, typename K, typename V, typename Mask, typename Noise,
          typename O, typename Statistics>
HELPER void attend(Lengths lengths, S softmax, double dropout, Q queries, K keys, V values, Mask mask, Noise noise,
                   O output, Statistics statistics) {
    typedef typename A::T T;
    const auto position = A::template position_of_block<A::HEADS, A::CAUSAL>(lengths.queries);
    const auto own = A::tile(A::warp_row());
    A::template fetch<A::ROWS>(A::tile(0), queries, position, lengths.queries);
    typename A::template Sums<A::WIDTH> sums;
    float largest[A::LANE_ROWS], base[A::LANE_ROWS] = {}, total[A::LANE_ROWS] = {};
    A::each_row([&](int r) { largest[r] = -INF; });
    const auto work = [&](typename A::template Corner<false> corner, T *key_tile, T *value_tile) {
        auto s = corner.scores(own, key_tile, softmax, mask);
        float fade[A::LANE_ROWS];
        A::each_row([&](int r) { fade[r] = largest[r]; });
        A::template each<A::STEP>(
            [&](int j, int i) { largest[i / 2] = fmaxf(largest[i / 2], s.at[j][i]); });
        A::each_row([&](int r) {
            largest[r] = A::row_max(largest[r]);
            base[r] = largest[r] == -INF ? 0 : largest[r];
            fade[r] = softmax.weight(fade[r], base[r]);
            total[r] *= fade[r];
        });
        A::template each<A::WIDTH>([&](int j, int i) { sums.at[j][i] *= fade[i / 2]; });
        A::template each<A::STEP>([&](int j, int i) {
            const float weight = softmax.weight(s.at[j][i], base[i / 2]);
            total[i / 2] += weight;
            s.at[j][i] = corner.dropped(weight, j, i, dropout, noise);
        });
        A::add_weighted(sums, s, value_tile);
    };
    A::walk_keys(A::tile(A::ROWS), position, lengths, keys, values, work);
    A::each_row([&](int r) {
        const float sum = A::row_sum(total[r]);
        total[r] = sum == 0 ? 0 : 1 / sum;
    });
    // These two stay apart: beside a mask of -1e9, a logarithm of the sum would be lost.
    A::store_numbers(statistics, position, lengths, 0, base);
    A::store_numbers(statistics, position, lengths, 1, total);
    A::store(output, position, lengths.queries, own, sums, [&](int r) { return total[r]; });
}

//@ attend_query_grad
// With weights p, and d = output . its gradient, a score's gradient is p (p's gradient - d).
template <typename A, typename S, typename Q, typename K, typename V, typename Mask, typename Noise,
          typename G, typename Statistics, typename O, typename Result, typename Dots>
HELPER void attend_query_grad(Lengths lengths, S softmax, double dropout, Q queries, K keys, V values, Mask mask,
                              Noise noise, G output_grad, Statistics statistics, O output,
                              Result query_grad, Dots output_dots) {
    typedef typename A::T T;
    const auto position = A::template position_of_block<A::HEADS, A::CAUSAL>(lengths.queries);
    const auto own = A::tile(A::warp_row()), own_grad = A::tile(A::ROWS + A::warp_row());
    A::template fetch<A::ROWS>(A::tile(0), queries, position, lengths.queries);
    A::template fetch<A::ROWS>(A::tile(A::ROWS), output_grad, position, lengths.queries);
    A::template fetch<A::ROWS>(A::tile(2 * A::ROWS), output, position, lengths.queries);
    A::await_tiles();

    // d is a diagonal of the same matmul as p's gradient, so the two cancel where they should.
    const auto square =
        A::template dots<8 * A::LANE_ROWS>(own_grad, A::tile(2 * A::ROWS + A::warp_row()));
    const auto statistic = [&](int kind, int r) {
        const int query = position.first + A::warp_row() + A::row(2 * r);
        return statistics(position.batch, position.head, kind, min(query, lengths.queries - 1));
    };
    float base[A::LANE_ROWS], dot[A::LANE_ROWS];
    A::each_row([&](int r) {
        const int first = A::row(0);
        const float *pair = square.at[r] + 2 * r;
        dot[r] = __shfl_sync(~0u, first % 2 ? pair[1] : pair[0], 4 * first + first / 2);
        base[r] = statistic(0, r);
    });
    A::store_numbers(output_dots, position, lengths, 0, dot);
    __syncthreads();

    // The weights are not divided by their sum until the end.
    typename A::template Sums<A::WIDTH> sums;
    const auto work = [&](typename A::template Corner<false> corner, T *key_tile, T *value_tile) {
        auto s = corner.scores(own, key_tile, softmax, mask);
        const auto weight_grads = A::template dots<A::STEP>(own_grad, value_tile);
        A::template each<A::STEP>([&](int j, int i) {
            const float weight_grad = corner.dropped(weight_grads.at[j][i], j, i, dropout, noise);
            s.at[j][i] = softmax.weight(s.at[j][i], base[i / 2]) * (weight_grad - dot[i / 2]);
        });
        A::add_weighted(sums, s, key_tile);
    };
    A::walk_keys(A::tile(2 * A::ROWS), position, lengths, keys, values, work);
    float scales[A::LANE_ROWS];
    A::each_row([&](int r) { scales[r] = softmax.scale * statistic(1, r); });
    A::store(query_grad, position, lengths.queries, own, sums, [&](int r) { return scales[r]; });
}

//@ attend_key_grad
// A block of keys walks along the queries that see it, in each head of its group.
template <typename A, typename S, typename Q, typename K, typename V, typename Mask, typename Noise,
          typename G, typename Statistics, typename Dots, typename KeyGrad, typename ValueGrad>
HELPER void attend_key_grad(Lengths lengths, S softmax, double dropout, Q queries, K keys, V values, Mask mask,
                            Noise noise, G output_grad, Statistics statistics, Dots output_dots,
                            KeyGrad key_grad, ValueGrad value_grad) {
    typedef typename A::T T;
    const auto position = A::template position_of_block<A::KEY_HEADS, false>(lengths.keys);
    const auto own = A::tile(A::warp_row()), own_values = A::tile(A::ROWS + A::warp_row());
    A::template fetch<A::ROWS>(A::tile(0), keys, position, lengths.keys);
    A::template fetch<A::ROWS>(A::tile(A::ROWS), values, position, lengths.keys);

    const int skipped = A::CAUSAL ? position.first / A::STEP : 0;
    const int steps = (lengths.queries + A::STEP - 1) / A::STEP - skipped;
    const auto position_of_step = [&](int step) {
        return typename A::BlockPosition{position.batch, position.head * A::GROUP + step % A::GROUP,
                                 (skipped + step / A::GROUP) * A::STEP};
    };
    const auto fetch_step = [&](int step, T *query_tile, T *grad_tile) {
        A::template fetch<A::STEP>(query_tile, queries, position_of_step(step), lengths.queries);
        A::template fetch<A::STEP>(grad_tile, output_grad, position_of_step(step), lengths.queries);
    };
    typename A::template Sums<A::WIDTH> key_sums, value_sums;
    const auto work = [&](int step, T *query_tile, T *grad_tile) {
        const auto from = position_of_step(step);
        const typename A::template Corner<true> corner = {from.batch, from.head, from.first,
                                                          position.first + A::warp_row(), lengths};
        if (corner.sees_nothing())
            return;
        auto s = corner.scores(own, query_tile, softmax, mask);
        auto grads = A::template dots<A::STEP>(own_values, grad_tile);
        A::template each<A::STEP>([&](int j, int i) {
            const float base = corner.number_of_query(statistics, 0, j, i);
            const float weight =
                softmax.weight(s.at[j][i], base) * corner.number_of_query(statistics, 1, j, i);
            const float weight_grad = corner.dropped(grads.at[j][i], j, i, dropout, noise);
            s.at[j][i] = corner.dropped(weight, j, i, dropout, noise);
            grads.at[j][i] = weight * (weight_grad - corner.number_of_query(output_dots, 0, j, i));
        });
        A::add_weighted(value_sums, s, grad_tile);
        A::add_weighted(key_sums, grads, query_tile);
    };
    A::walk(A::tile(2 * A::ROWS), steps * A::GROUP, fetch_step, work);
    A::store(key_grad, position, lengths.keys, own, key_sums, [&](int) { return softmax.scale; });
    A::store(value_grad, position, lengths.keys, own_values, value_sums, [](int) { return 1.0f; });
}
