/* Kernels write a large output where the caller wants it. Any other is copied there from scratch.
 */
#include "runtime/outputs.h"

/* A smaller output is copied in less time than it takes to check it against many others. */
enum { LEAST_BYTES_IN_PLACE = 4096 };

typedef struct {
    uintptr_t start, end;
} ByteRange;

/* An axis that comes from data counts at its bound, for which the caller has room. */
static ByteRange range_of(const MlrtEngine *engine, const MlrtTensor *tensor, const MlrtDim *dims,
                          const void *address) {
    int64_t bytes = address ? mlrt_types[tensor->dtype].bytes : 0;
    for (int64_t axis = 0; axis < tensor->rank; axis++)
        bytes *= dims && mlrt_is_from_data(engine->model, dims[axis])
                     ? dims[axis].most
                     : mlrt_extent(tensor, dims, axis, engine->sizes->values);
    return (ByteRange){(uintptr_t)address, (uintptr_t)address + (uintptr_t)bytes};
}

static bool overlap(ByteRange a, ByteRange b) {
    return a.start < b.end && b.start < a.end;
}

/* Not if it shares memory with an input or another output, be it the caller's or scratch. */
static bool can_make_in_place(const MlrtEngine *engine, const MlrtEntry *entry,
                              const void *const *inputs, void *const *outputs, int64_t port) {
    const MlrtOutput *output = &entry->outputs[port];
    ByteRange own = range_of(engine, &output->tensor, output->dims, outputs[port]);
    if (engine->model->gpu || own.end - own.start < LEAST_BYTES_IN_PLACE)
        return false;
    for (int64_t i = 0; i < entry->input_count; i++) {
        const MlrtInput *input = &entry->inputs[i];
        if (overlap(own, range_of(engine, &input->tensor, input->dims, inputs[i])))
            return false;
    }
    for (int64_t i = 0; i < entry->output_count; i++) {
        const MlrtOutput *other = &entry->outputs[i];
        if (i != port && (other->offset == output->offset ||
                          overlap(own, range_of(engine, &other->tensor, other->dims, outputs[i]))))
            return false;
    }
    return true;
}

const MlrtCall *mlrt_call_into(MlrtEngine *engine, const MlrtEntry *entry,
                               const void *const *inputs, void *const *outputs) {
    void **in_place = engine->frame.outputs;
    for (int64_t i = 0; i < entry->output_count; i++)
        in_place[i] = can_make_in_place(engine, entry, inputs, outputs, i) ? outputs[i] : NULL;
    const MlrtCall *call = mlrt_call(engine, entry, inputs);
    for (int64_t i = 0; i < entry->output_count; i++) {
        const MlrtOutput *output = &entry->outputs[i];
        if (call && outputs[i] && !in_place[i])
            mlrt_read(engine, output->device, MLRT_REGION_SCRATCH, output->offset, outputs[i],
                      mlrt_port_bytes(&output->tensor, output->dims, call->sizes));
        in_place[i] = NULL;
    }
    return call;
}
