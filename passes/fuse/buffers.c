/* The buffers of a schedule, and the program's constants and fault sites behind some of them. */
#include "passes/fuse/fuser.h"

/* Enough for the widest access that a GPU makes. */
enum { LITERAL_ALIGNMENT = 16 };

static Buffer *add_buffer(Fuser *f, Buffer buffer) {
    Arena *lasting = f->sharing->program->ctx->arena;
    Schedule *schedule = f->function->schedule;
    if (dim_equal(buffer.exact_bytes, 0))
        buffer.exact_bytes = DIM(buffer.bytes);
    buffer.id = schedule->buffers.count;
    VEC_PUSH(lasting, schedule->buffers, arena_copy(lasting, &buffer, sizeof buffer));
    VEC_PUSH(f->arena, f->uses, (BufferUse){0});
    return VEC_LAST(schedule->buffers);
}

Buffer *scratch_buffer(Fuser *f, Device device, Type type) {
    return add_buffer(f, (Buffer){.region = REGION_SCRATCH,
                                  .device = device,
                                  .bytes = type_bytes(type),
                                  .exact_bytes = type_exact_bytes(type)});
}

Buffer *buffer_like(Fuser *f, const Buffer *temporary) {
    return add_buffer(f, *temporary);
}

/* One Buffer for each piece of memory, so that all accesses to it are seen to depend. */
static Buffer *fixed_buffer(Fuser *f, Buffer buffer, int64_t number) {
    int64_t key[] = {buffer.region, buffer.device, number};
    void **slot = table_slot(&f->fixed_buffers, key, sizeof key);
    return *slot = *slot ? *slot : add_buffer(f, buffer);
}

static Buffer *buffer_at(Fuser *f, Region region, Device device, int64_t offset, int64_t bytes) {
    return fixed_buffer(
        f, (Buffer){.region = region, .device = device, .bytes = bytes, .offset = offset}, offset);
}

Buffer *global_buffer(Fuser *f, const Global *global) {
    Buffer buffer = {.region = global_region(global),
                     .device = global->device,
                     .bytes = type_bytes(global->type),
                     .global = global};
    return fixed_buffer(f, buffer, global->index);
}

static int64_t literal_offset(Fuser *f, const Value *literal) {
    static const char padding[LITERAL_ALIGNMENT];
    Text key = {.arena = f->arena},
         *constants = &f->sharing->program->plan->constants[literal->device];
    size_t bytes = (size_t)type_bytes(literal->type);
    text_printf(&key, "%d %d ", literal->device, literal->type.dtype);
    text_append_bytes(&key, literal->attr.data, bytes);
    void **slot = table_slot(&f->sharing->literals, key.data, key.length);
    if (!*slot) {
        text_append_bytes(constants, padding, -constants->length % LITERAL_ALIGNMENT);
        *slot = arena_copy(constants->arena, &constants->length, sizeof constants->length);
        text_append_bytes(constants, literal->attr.data, bytes);
    }
    return (int64_t)(*(const size_t *)*slot);
}

Buffer *source_buffer(Fuser *f, const Value *source) {
    int64_t bytes = type_bytes(source->type);
    if (source->op == OP_LOAD)
        return global_buffer(f, source->attr.global);
    if (source->op == OP_CONTROL)
        return buffer_at(f, REGION_CONTROL, source->device, 8 * (int64_t)source->attr.control,
                         bytes);
    if (source->op == OP_LITERAL)
        return buffer_at(f, REGION_CONSTANTS, source->device, literal_offset(f, source), bytes);
    Buffer input = {.region = REGION_INPUTS,
                    .device = source->device,
                    .bytes = bytes,
                    .exact_bytes = type_exact_bytes(source->type),
                    .port = source->attr.port};
    return fixed_buffer(f, input, input.port);
}

Buffer *fault_buffer(Fuser *f, const Value *check) {
    Plan *plan = f->sharing->program->plan;
    Arena *lasting = f->sharing->program->ctx->arena;
    FaultSite site =
        check->op == OP_ASSERT
            ? (FaultSite){check->origin, .message = check->attr.message}
            : (FaultSite){check->origin, NULL, check->attr.range.low, check->attr.range.high};
    int64_t numbers[] = {site.origin->span.line, site.origin->span.column, site.low.bits,
                         site.high.bits};
    Text key = {.arena = f->arena};
    text_append_bytes(&key, numbers, sizeof numbers);
    text_append(&key, site.message ? site.message : "");
    void **slot = table_slot(&f->sharing->fault_sites, key.data, key.length);
    if (!*slot) {
        *slot = arena_copy(lasting, &plan->fault_sites.count, sizeof plan->fault_sites.count);
        VEC_PUSH(lasting, plan->fault_sites, site);
    }
    int64_t bytes = dtype_bytes(DT_I64);
    return buffer_at(f, REGION_FAULTS, check->device, *(const int *)*slot * bytes, bytes);
}
