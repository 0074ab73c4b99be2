/* The passes themselves. Each file opens with what its pass assumes and what it guarantees. */
#pragma once

#include "passes/pipeline.h"

void check_groups(Program *program, const PassOptions *options);
void place_values(Program *program, const PassOptions *options);
void differentiate(Program *program, const PassOptions *options);
void add_optimizers(Program *program, const PassOptions *options);
