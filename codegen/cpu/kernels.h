/* The emitter of each kind of kernel. Each fills the body of a function that has been begun. */
#pragma once

#include "codegen/cpu/emit.h"
#include "runtime/abi.h"

/* The arguments of an `MlrtKernel`, with the address of each parameter loaded. */
typedef struct {
    const Ssa *params;
    Ssa task, scratch;
    Ssa task_count; /* of this launch, if the kernel's points vary; else NULL */
    Ssa shape;      /* the address of its `MlrtLaunchShape`, if it has one */
} KernelFrame;

/* Also takes sequences, and matmuls that suit no register tile. */
CpuKernel emit_loop_kernel(Emitter *e, const Kernel *kernel, const KernelFrame *frame);
CpuKernel emit_matmul_kernel(Emitter *e, const Kernel *kernel, const KernelFrame *frame);
CpuKernel emit_attention_kernel(Emitter *e, const Kernel *kernel, const KernelFrame *frame);
/* As `emit_matmul_kernel`, but it also takes weights that are quantized. */
CpuKernel emit_any_matmul(Emitter *e, const Kernel *kernel, const KernelFrame *frame);
CpuKernel emit_sort_kernel(Emitter *e, const Kernel *kernel, const KernelFrame *frame);
CpuKernel emit_fft_kernel(Emitter *e, const Kernel *kernel, const KernelFrame *frame);
CpuKernel emit_winograd_kernel(Emitter *e, const Kernel *kernel, const KernelFrame *frame);

/* Into how many tasks to cut work that takes about this long. */
int64_t tasks_worth(double cycles);
/* The tasks of a kernel that takes this long at the usual sizes, and their number in this launch.
 */
CpuKernel plan_tasks(const Kernel *kernel, double cycles, int64_t most_tasks);
/* Loads the member of `MlrtLaunchShape` that is at this offset. */
Ssa launch_word(Emitter *e, const KernelFrame *frame, size_t offset);
Ssa task_count_of(Emitter *e, const KernelFrame *frame, CpuKernel plan);
/* Part `part` of `parts` nearly equal ones of [0, extent), cut at multiples of `unit`. */
Range share_of(Emitter *e, Ssa part, Ssa parts, Ssa extent, int64_t unit);
