/* A PEFT adapter's tensors mean what the settings in its `adapter_config.json` make of them. */
#pragma once

#include "runtime/abi.h"
#include "runtime/files/input.h"

/* Fails if the file has other settings than the model's. */
bool mlrt_compare_adapter(MlrtArena *arena, const MlrtModel *model, const MlrtFile *config);
/* Fails if such a file lies beside these tensors, with other settings than the model's. */
bool mlrt_check_adapter(MlrtArena *arena, const MlrtModel *model, const char *tensors_path);
