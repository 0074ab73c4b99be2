/* The passes themselves. Each file opens with what its pass assumes and what it guarantees. */
#pragma once

#include "passes/pipeline.h"

void check_groups(Program *program, const PassOptions *options);
void place_values(Program *program, const PassOptions *options);
void choose_attention(Program *program, const PassOptions *options);
void see_through_writes(Program *program, const PassOptions *options);
void differentiate(Program *program, const PassOptions *options);
void add_optimizers(Program *program, const PassOptions *options);
void decompose(Program *program, const PassOptions *options);
void simplify(Program *program, const PassOptions *options);
void lower_precision(Program *program, const PassOptions *options);
void prepare_weights(Program *program, const PassOptions *options);
void gather_buckets(Program *program, const PassOptions *options);
void split_sums(Program *program, const PassOptions *options);
void fuse_kernels(Program *program, const PassOptions *options);
void gather_waves(Program *program, const PassOptions *options);
void join_launches(Program *program, const PassOptions *options);
void plan_memory(Program *program, const PassOptions *options);

/* The simplify pass on one entry point, for the passes that leave work for it. */
void simplify_function(Function *function);
