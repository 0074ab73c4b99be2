/* The CPU back end: each kernel becomes an `MlrtKernel` function of the kernel's name. */
#pragma once

#include <llvm-c/TargetMachine.h>

#include "ir/schedule.h"

typedef enum { ARCH_X86_64, ARCH_AARCH64 } Architecture;

#if defined(__aarch64__)
#define HOST_ARCHITECTURE ARCH_AARCH64
#else
#define HOST_ARCHITECTURE ARCH_X86_64
#endif

typedef struct {
    Architecture architecture;
    const char *name;                         /* for messages */
    const char *triple, *llvm_cpu, *features; /* as LLVM spells them */
    int vector_bytes, vector_registers;
    bool has_fma;
    bool multiplies_by_lane; /* one operand may be a lane of a register, with no broadcast */
    bool emulates_dots;      /* as in Options */
    int64_t l1_bytes, l2_bytes;
} CpuTarget;

/* That of `--target` and `--cpu`, or else this machine. Abandons on a name that it does not know.
 */
CpuTarget cpu_target(Context *ctx);
/* `feature` is as in `CpuTarget.features`: "+avx2". */
bool cpu_has_feature(const CpuTarget *target, const char *feature);
/* Makes position-independent code. The caller disposes of it. */
LLVMTargetMachineRef cpu_target_machine(const CpuTarget *target, LLVMCodeGenOptLevel level);

typedef struct {
    int64_t task_count;    /* on a few threads */
    int64_t most_tasks;    /* if not 0, more threads get more tasks, up to so many */
    int64_t scratch_bytes; /* that a task needs for itself */
    /* If its points vary, `task_count` is the most, and a launch has a task for so many of them. */
    int64_t points_per_task;
} CpuKernel;

typedef enum { CPU_OBJECT, CPU_ASSEMBLY, CPU_LLVM_IR } CpuFormat;

typedef struct {
    CpuKernel *kernels; /* by `Kernel.index`; zero for a GPU's */
    VEC(Text) files;    /* in the format asked for; the same bytes on any number of cores */
} CpuCode;

CpuCode cpu_compile(const Program *program, const CpuTarget *target, CpuFormat format);
