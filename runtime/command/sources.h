/* The arguments of --data: FILE.safetensors, NAME=FILE.npy and NAME=FILE:DTYPE[+SKIP]. */
#pragma once

#include "runtime/command/command.h"

/* Finds an array for each input of `entry`. Raw numbers are cut into rows of its shapes. */
bool mlrt_open_sources(MlrtCommand *command, const MlrtStrings *sources, const MlrtEntry *entry,
                       MlrtArray *arrays);

/* These fail if the output of an option is a file that the command reads as data, or as weights. */
bool mlrt_check_not_weights(MlrtCommand *command, const char *option, const char *output);
bool mlrt_check_not_data(MlrtCommand *command, const char *option, const char *output);
/* Whether two paths, which need not exist, name one file. */
bool mlrt_is_same_file(const char *a, const char *b);
