/* Gives each root a place in memory and the kernels that fill it. */
#include "passes/fuse/fuser.h"

/* A launch that reads one buffer and writes another, with no expressions. */
static Draft *draft_between(Fuser *f, const Value *value, KernelKind kind, Buffer *const *buffers,
                            int written) {
    Draft *draft = new_draft(f, value, kind);
    for (int i = 0; i < 2; i++) {
        draft_param(f->arena, draft, buffers[i],
                    (i == written ? value : value->args[0])->type.dtype);
        draft->kernel.params.items[i].is_written = i == written;
        draft->kernel.params.items[i].is_read = i != written;
    }
    return draft;
}

static BufferView emit_sort(Fuser *f, const Value *sort) {
    Value *x = sort->args[0];
    Shape shape = x->type.shape;
    View rows = layout_view(layout_with_fastest(shape.rank, sort->attr.axis), shape);
    BufferView keys = new_buffer_view(f, x, rows), order = new_buffer_view(f, sort, rows);
    write_value(f, x, keys);
    Draft *draft = draft_between(f, sort, KERNEL_SORT, (Buffer *[]){keys.buffer, order.buffer}, 1);
    Kernel *kernel = &draft->kernel;
    Dim length = shape.dims[sort->attr.axis],
        count = shape_count(shape_remove(shape, AXIS(sort->attr.axis)));
    if (dim_may_step(count))
        kernel->axes[kernel->axis_count++] = (Axis){count, AXIS_OUTER};
    kernel->axes[kernel->axis_count++] = (Axis){length, AXIS_INNER};
    kernel->descending = sort->attr.descending;
    for (int i = 0; i < 2 && draft->target->is_host; i++)
        kernel->unread[i] = f->facts[sort->id].unread[i];
    schedule_draft(f, draft);
    return order;
}

/* The kernel reads the parts of interleaved numbers in place, but not elements further apart. */
static BufferView emit_fft(Fuser *f, const Value *fft) {
    BufferView parts[2], result = new_buffer_view(f, fft, view_whole(fft->type.shape));
    int count = value_is_constant(fft->args[1], 0) ? 1 : 2;
    for (int i = 0; i < count; i++) {
        parts[i] = buffer_view_of(f, fft->args[i]);
        if (!dim_equal(parts[i].view.strides[1], 1) && !dim_equal(parts[i].view.strides[1], 2))
            parts[i] = store_row_major(f, fft->args[i]);
    }
    schedule_draft(f, draft_of_fft(f, fft, result.buffer, parts, count));
    return result;
}

static BufferView emit_winograd(Fuser *f, const Value *value) {
    BufferView operands[3];
    for (int i = 0; i < COUNT_OF(operands); i++) {
        operands[i] = buffer_view_of(f, value->args[i]);
        if (i != WINOGRAD_TAPS && !view_is_contiguous(operands[i].view))
            operands[i] = store_row_major(f, value->args[i]);
    }
    BufferView result = new_buffer_view(f, value, view_whole(value->type.shape));
    schedule_draft(f, draft_of_winograd(f, value, result.buffer, operands));
    return result;
}

static BufferView emit_copy(Fuser *f, const Value *copy) {
    BufferView from = buffer_view_of(f, copy->args[0]),
               to = new_buffer_view(f, copy, view_whole(copy->type.shape));
    if (!view_is_contiguous(from.view))
        from = store_row_major(f, copy->args[0]);
    Draft *draft = draft_between(f, copy, KERNEL_LOOP, (Buffer *[]){to.buffer, from.buffer}, 0);
    draft->is_copy = true;
    draft->source_offset = dim_mul(from.view.offset, dtype_bytes(copy->type.dtype));
    schedule_draft(f, draft);
    return to;
}

static BufferView emit_collective(Fuser *f, const Value *value, KernelKind kind, BufferView place) {
    Draft *draft = new_draft(f, value, kind);
    Kernel *kernel = &draft->kernel;
    draft_param(f->arena, draft, place.buffer, value->type.dtype);
    kernel->params.items[0].is_read = kernel->params.items[0].is_written = true;
    if (dim_may_step(shape_count(value->type.shape)))
        kernel->axes[kernel->axis_count++] = (Axis){shape_count(value->type.shape), AXIS_OUTER};
    schedule_draft(f, draft);
    return place;
}

static BufferView emit_all_reduce(Fuser *f, const Value *sum) {
    BufferView place = natural_buffer_view(f, sum);
    place.buffer->is_written_in_parts = true;
    Dim start = {0};
    for (int i = 0; i < sum->arg_count; i++) {
        View part = view_whole(sum->args[i]->type.shape);
        part.offset = start;
        write_value(f, sum->args[i], (BufferView){place.buffer, part});
        start = dim_add(start, shape_count(part.shape));
    }
    return emit_collective(f, sum, KERNEL_ALL_REDUCE, place);
}

static void emit_size(Fuser *f, const Value *size) {
    BufferView place = buffer_view_of(f, size->args[0]);
    Draft *draft = new_draft(f, size, KERNEL_SIZE);
    draft_param(f->arena, draft, place.buffer, DT_I64);
    draft->kernel.params.items[0].is_read = true;
    draft->source_offset = dim_mul(place.view.offset, dtype_bytes(DT_I64));
    draft->symbol = size->attr.dim;
    schedule_draft(f, draft);
}

static BufferView emit_contiguous(Fuser *f, const Value *value) {
    BufferView place = new_buffer_view(f, value, view_whole(value->type.shape));
    write_value(f, value->args[0], place);
    return place;
}

static BufferView emit_root(Fuser *f, Value *value) {
    switch (value->op) {
    case OP_INPUT:
    case OP_LOAD:
    case OP_CONTROL:
    case OP_LITERAL: return (BufferView){source_buffer(f, value), view_whole(value->type.shape)};
    case OP_QUANTIZED_MATMUL:
    case OP_MATMUL: return emit_matmul(f, value);
    case OP_WINOGRAD: return emit_winograd(f, value);
    case OP_ARGSORT: return emit_sort(f, value);
    case OP_FFT: return emit_fft(f, value);
    case OP_ATTENTION:
    case OP_ATTENTION_QUERY_GRAD:
    case OP_ATTENTION_KEY_GRAD: return emit_attention(f, value);
    case OP_SECOND_RESULT: return *f->facts[value->args[0]->id].second_buffer_view;
    case OP_COPY: return emit_copy(f, value);
    case OP_ALL_REDUCE: return emit_all_reduce(f, value);
    case OP_AWAIT:
        return emit_collective(f, value, KERNEL_AWAIT, buffer_view_of(f, value->args[0]));
    case OP_CONTIGUOUS: return emit_contiguous(f, value);
    case OP_CONCAT: return emit_concat(f, value);
    case OP_MERGE: return emit_merge(f, value);
    case OP_INSERT:
    case OP_SCATTER: return emit_write(f, value);
    default: {
        BufferView place = natural_buffer_view(f, value);
        place.buffer->is_assertion_result = value->op == OP_ASSERT;
        place.buffer->yields_to_reader = f->facts[value->id].readers == 1;
        schedule_draft(f, draft_of_value(f, value, place, true));
        return place;
    }
    }
}

static bool fills_its_buffer(const Value *value, BufferView place) {
    return dim_equal(place.buffer->exact_bytes, type_exact_bytes(value->type)) &&
           view_is_contiguous(place.view);
}

static void emit_output(Fuser *f, const Value *output) {
    Value *x = output->args[0];
    BufferView place;
    if (!find_buffer_view(f, x, &place) || place.buffer->region != REGION_SCRATCH ||
        !fills_its_buffer(x, place))
        place = store_row_major(f, x);
    f->function->schedule->outputs.items[output->attr.port] = place.buffer;
}

/*
 * Globals are written last, from temporaries, as every load must see the old contents. Merging then
 * moves each write into the kernel that made its value, once the old contents have been read.
 */
static void emit_stores(Fuser *f, Values stores) {
    VEC_EACH (store, stores) {
        Value *x = (*store)->args[0];
        BufferView place;
        bool is_there = find_buffer_view(f, x, &place) &&
                        place.buffer->global == (*store)->attr.global && fills_its_buffer(x, place);
        if (!is_there)
            write_value(
                f, x,
                (BufferView){global_buffer(f, (*store)->attr.global), view_whole(x->type.shape)});
    }
}

static void hold_for_store(Fuser *f, const Value *store) {
    Value *x = store->args[0];
    BufferView place;
    const Value *owner = find_buffer_view(f, x, &place);
    bool is_safe = owner && (!place.buffer->global || (place.buffer->global == store->attr.global &&
                                                       fills_its_buffer(x, place)));
    if (!is_safe && x->op != OP_CONSTANT)
        store_row_major(f, x);
}

void emit_function(Fuser *f) {
    Values stores = {0};
    VEC_EACH (item, f->function->values) {
        Value *value = *item;
        f->guard = value->guard;
        if (value->op == OP_OUTPUT) {
            emit_output(f, value);
        } else if (value->op == OP_SIZE) {
            emit_size(f, value);
        } else if (value->op == OP_STORE) {
            hold_for_store(f, value);
            VEC_PUSH(f->arena, stores, value);
        } else if (f->facts[value->id].is_root) {
            set_buffer_view(f, value, emit_root(f, value));
        }
    }
    f->guard = NO_GUARD;
    emit_stores(f, stores);
}
