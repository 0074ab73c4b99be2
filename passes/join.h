/* What fusion needs to know of the join pass. */
#pragma once

/* A larger matmul fills a GPU by itself, and its launch is a small part of its time. */
#define MOST_BATCHED_FLOPS 2.5e9
