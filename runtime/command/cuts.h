/* Noticing that a data file was cut short while it is mapped, before what was read is used. */
#pragma once

#include "runtime/command/dataset.h"

/* From then on, what is cut from its files reads as zeros. */
bool mlrt_watch_for_cuts(MlrtDataset *dataset);
/* A check looks only at the shards that were marked since the last, as there may be thousands. */
void mlrt_mark_read(MlrtDataset *dataset, const MlrtShard *shard);
/* Fails, with the file's name, if anything read from the dataset so far may be such zeros. */
bool mlrt_check_uncut(MlrtDataset *dataset);

/* For the handler of SIGBUS. False if the address is not in a watched file. */
bool mlrt_absorb_cut(const void *address);
