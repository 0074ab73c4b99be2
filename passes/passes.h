/* The passes themselves. Each file opens with what its pass assumes and what it guarantees. */
#pragma once

#include "passes/pipeline.h"

void check_groups(Program *program);
void place_values(Program *program);
void choose_attention(Program *program);
void see_through_writes(Program *program);
void differentiate(Program *program);
void add_gauges(Program *program);
void add_optimizers(Program *program);
void watch_values(Program *program);
void gate_inference(Program *program);
void decompose(Program *program);
void simplify(Program *program);
void pack_weights(Program *program);
void lower_precision(Program *program);
void prepare_weights(Program *program);
void gather_buckets(Program *program);
void split_sums(Program *program);
void fuse_kernels(Program *program);
void gather_waves(Program *program);
void join_launches(Program *program);
void plan_memory(Program *program);

/* The simplify pass on one entry point, for the passes that leave work for it. */
void simplify_function(Function *function);
