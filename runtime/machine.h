/* The processor that the model runs on: its instructions and its floating-point mode. */
#pragma once

#include "runtime/abi.h"
#include "runtime/error.h"

/* Whether this processor, and its system, can run code that uses `feature`, as LLVM names it. */
bool mlrt_processor_has(const char *feature);
/* Fails if the model was compiled for instructions that this processor lacks. */
bool mlrt_check_processor(const MlrtModel *model, MlrtError *error);
/* Whether the model was compiled to use `feature`, as LLVM names it. */
bool mlrt_model_uses(const MlrtModel *model, const char *feature);

typedef struct {
    uint64_t control, status;
} MlrtFloatMode;

/* Makes this thread round to nearest, keep subnormals and never trap. Returns the old mode. */
MlrtFloatMode mlrt_enter_float_mode(void);
void mlrt_restore_float_mode(MlrtFloatMode mode);

/* Tells the core that it is in a spin loop. */
static inline void mlrt_pause(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}
