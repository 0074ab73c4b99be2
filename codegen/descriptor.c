/* The MlrtModel that tells the runtime all about a model. */
#include <string.h>

#include "codegen/gauges.h"

MlrtDType runtime_dtype(Context *ctx, DType dtype) {
    switch (dtype) {
    case DT_BOOL: return MLRT_BOOL;
    case DT_U8: return MLRT_U8;
    case DT_I32: return MLRT_I32;
    case DT_I64: return MLRT_I64;
    case DT_F32: return MLRT_F32;
    case DT_F64: return MLRT_F64;
    default: internal_error(ctx, "the runtime has no %s tensors", dtype_torch_name(dtype));
    }
}

MlrtTensor runtime_tensor(Context *ctx, const char *name, const Type *type, bool is_complex) {
    int64_t *shape = NEW_ARRAY(ctx->arena, int64_t, type->shape.rank);
    for (int i = 0; i < type->shape.rank; i++)
        shape[i] = dim_usual(type->shape.dims[i]);
    return (MlrtTensor){name, is_complex ? MLRT_C64 : runtime_dtype(ctx, type->dtype),
                        type->shape.rank - is_complex, shape};
}

void point_into_tensor(Record *record, const MlrtTensor *tensor) {
    point_to_string(record, &tensor->name, tensor->name);
    point(record, &tensor->shape,
          number_table(record->m, "shape", tensor->shape, (int)tensor->rank));
}

static void fill_port(Record *record, MlrtTensor *tensor, const MlrtDim *const *dims,
                      const Port *port) {
    *tensor = runtime_tensor(record->m->program->ctx, port->name, &port->type, port->is_complex);
    point_into_tensor(record, tensor);
    if (!shape_varies(port->type.shape))
        return;
    Record axes = RECORD(record->m, MlrtDim, tensor->rank);
    for (int i = 0; i < tensor->rank; i++)
        fill_dim(&axes, (MlrtDim *)axes.items + i, port->type.shape.dims[i]);
    point(record, dims, record_finish(&axes, "dims"));
}

static MlrtAxis axis_form(Dim d) {
    DimNode node = dim_node(d);
    if (node.op == DIM_CONSTANT)
        return (MlrtAxis){.offset = d.bits};
    if (node.op == DIM_SYMBOL)
        return (MlrtAxis){(uint64_t)1 << node.symbol->slot, .slope = 1};
    MlrtAxis a = axis_form(node.a), b = axis_form(node.b), form = {.sizes = a.sizes | b.sizes};
    if (a.sizes && b.sizes)
        return form;
    if (node.op == DIM_ADD)
        return (MlrtAxis){form.sizes, a.slope + b.slope, a.offset + b.offset};
    if (node.op == DIM_MUL)
        return (MlrtAxis){form.sizes, a.slope * b.offset + a.offset * b.slope, a.offset * b.offset};
    return form;
}

static LLVMValueRef describe_axes(Module *m, Shape shape) {
    Record record = RECORD(m, MlrtAxis, shape.rank);
    for (int i = 0; i < shape.rank; i++)
        ((MlrtAxis *)record.items)[i] = axis_form(shape.dims[i]);
    return record_finish(&record, "axes");
}

static LLVMValueRef describe_inputs(Module *m, const Function *function) {
    Record record = RECORD(m, MlrtInput, function->inputs.count);
    MlrtInput *input = record.items;
    VEC_EACH (port, function->inputs) {
        *input = (MlrtInput){.is_target = port->is_target,
                             .has_rows = port->has_rows,
                             .has_range = port->has_range,
                             .low = port->low,
                             .high = port->high};
        fill_port(&record, &input->tensor, &input->dims, port);
        if (shape_varies(port->type.shape))
            point(&record, &input->axes, describe_axes(m, port->type.shape));
        input++;
    }
    return record_finish(&record, "inputs");
}

static LLVMValueRef describe_uploads(Module *m, const Schedule *schedule, int64_t *count) {
    VEC(MlrtUpload) uploads = {0};
    VEC_EACH (item, schedule->buffers) {
        const Buffer *buffer = *item;
        if (buffer->region == REGION_INPUTS && device_is_gpu(buffer->device))
            VEC_PUSH(m->arena, uploads,
                     (MlrtUpload){buffer->port, runtime_device(buffer->device), buffer->offset});
    }
    Record record = RECORD_OF(m, uploads);
    *count = uploads.count;
    return record_finish(&record, "uploads");
}

MlrtSetting *runtime_settings(const Program *program) {
    int count = program->adapter_settings.count;
    MlrtSetting *settings = NEW_ARRAY(program->ctx->arena, MlrtSetting, count);
    for (int i = 0; i < count; i++)
        settings[i] = (MlrtSetting){program->adapter_settings.items[i].name,
                                    program->adapter_settings.items[i].value};
    return settings;
}

static LLVMValueRef describe_adapter(Module *m) {
    int count = m->program->adapter_settings.count;
    MlrtSetting *settings = runtime_settings(m->program);
    Record record = record_create(m, settings, sizeof *settings * (size_t)count);
    for (int i = 0; i < count; i++)
        point_to_string(&record, &settings[i].name, settings[i].name);
    return record_finish(&record, "adapter_settings");
}

static LLVMValueRef describe_outputs(Module *m, const Function *function) {
    Record record = RECORD(m, MlrtOutput, function->outputs.count);
    for (int i = 0; i < function->outputs.count; i++) {
        const Buffer *buffer = function->schedule->outputs.items[i];
        MlrtOutput *output = (MlrtOutput *)record.items + i;
        *output = (MlrtOutput){.device = runtime_device(buffer->device),
                               .offset = buffer->offset,
                               .has_rows = function->outputs.items[i].has_rows,
                               .merge = function->outputs.items[i].merge,
                               .is_watched = function->outputs.items[i].is_watched};
        fill_port(&record, &output->tensor, &output->dims, &function->outputs.items[i]);
    }
    return record_finish(&record, "outputs");
}

static LLVMValueRef describe_launches(Module *m, const Schedule *schedule) {
    Record record = RECORD(m, MlrtLaunch, schedule->launches.count);
    MlrtLaunch *entry = record.items;
    VEC_EACH (launch, schedule->launches) {
        const Kernel *kernel = launch->kernel;
        *entry = (MlrtLaunch){.device = runtime_device(launch->device),
                              .phase = launch->origin->phase,
                              .flops = kernel ? kernel_flops(kernel) : 0,
                              .bytes = kernel ? kernel_bytes(kernel)
                                              : (double)dim_hint(launch->copy_bytes)};
        fill_source_line(&record, &entry->where, launch->origin->span);
        point_to_string(&record, &entry->module, origin_module(launch->origin));
        point_to_string(&record, &entry++->kernel, kernel ? kernel->name : "copy");
    }
    return record_finish(&record, "launches");
}

static int region_flags(const Schedule *schedule) {
    int flags = 0;
    VEC_EACH (buffer, schedule->buffers)
        if ((*buffer)->region == REGION_DERIVED)
            flags |= MLRT_USES_DERIVED;
    VEC_EACH (launch, schedule->launches)
        for (int i = 0; i < launch->args.count; i++)
            if (launch_writes(launch, i) && launch->args.items[i].buffer->region == REGION_WEIGHTS)
                flags |= MLRT_WRITES_WEIGHTS;
    return flags;
}

static LLVMValueRef describe_ranges(Module *m, SizeRanges ranges) {
    Record record = RECORD(m, MlrtRange, ranges.count);
    MlrtRange *next = record.items;
    VEC_EACH (range, ranges)
        *next++ = (MlrtRange){range->min, range->max, range->usual};
    return record_finish(&record, "ranges");
}

static Dim named_size_checks(const Function *function) {
    Dim all = DIM(1);
    VEC_EACH (check, function->size_checks) {
        const Symbol *last = dim_last_symbol(check->condition);
        if (last && !last->is_from_data)
            all = dim_and(all, check->condition);
    }
    return all;
}

static void fill_entry(Record *record, MlrtEntry *entry, const Function *function) {
    Module *m = record->m;
    const Schedule *schedule = function->schedule;
    entry->kind = function->kind;
    entry->flags = function->flags | region_flags(schedule);
    entry->size = function->size;
    entry->padded_rows = function->padded_rows;
    entry->too_few_rows = function->too_few_rows;
    entry->total_set = function->total_set;
    entry->sizes_in_totals = (uint64_t)function->sizes_in_totals;
    entry->input_count = function->inputs.count;
    entry->output_count = function->outputs.count;
    entry->launch_count = schedule->launches.count;
    for (Device device = DEVICE_CPU; device < DEVICE_END; device++)
        entry->scratch_bytes[runtime_device(device)] = schedule->scratch_bytes[device];
    point_to_string(record, &entry->name, function->name);
    point(record, &entry->ranges, describe_ranges(m, function_ranges(function)));
    fill_dim(record, &entry->accepts, named_size_checks(function));
    point(record, &entry->driver, define_driver(m, function));
    point(record, &entry->inputs, describe_inputs(m, function));
    point(record, &entry->uploads, describe_uploads(m, schedule, &entry->upload_count));
    point(record, &entry->outputs, describe_outputs(m, function));
    point(record, &entry->launches, describe_launches(m, schedule));
    point(record, &entry->gauges, describe_gauges(m, function->gauges));
}

static LLVMValueRef describe_entries(Module *m) {
    Record record = RECORD(m, MlrtEntry, m->program->functions.count);
    MlrtEntry *entry = record.items;
    VEC_EACH (function, m->program->functions)
        fill_entry(&record, entry++, *function);
    return record_finish(&record, "entries");
}

static LLVMValueRef describe_fault_sites(Module *m) {
    const Plan *plan = m->program->plan;
    Record record = RECORD(m, MlrtFaultSite, plan->fault_sites.count);
    MlrtFaultSite *entry = record.items;
    VEC_EACH (site, plan->fault_sites) {
        fill_dim(&record, &entry->low, site->low);
        fill_dim(&record, &entry->high, site->high);
        if (site->message)
            point_to_string(&record, &entry->message, site->message);
        fill_source_line(&record, &entry++->where, site->origin->span);
    }
    return record_finish(&record, "fault_sites");
}

static LLVMValueRef text_blob(Module *m, const char *kind, int number, const Text *text) {
    const char *symbol = arena_printf(m->arena, "mlower.%s.%d", kind, number);
    return module_blob(m, (Blob){symbol, (int64_t)text->length, .data = text->data});
}

static void fill_groups(Record *record, MlrtModel *model) {
    Module *m = record->m;
    int count = m->program->ctx->options.emit == EMIT_EXE ? 0 : m->program->groups.count;
    int64_t *takes = NEW_ARRAY(m->arena, int64_t, count);
    for (int i = 0; i < count; i++)
        takes[i] = momentum_of(&m->program->groups.items[i]) != HYPER_COUNT;
    model->group_count = count;
    point(record, &model->takes_momentum, number_table(m, "takes_momentum", takes, count));
}

static void fill_devices(Record *record, MlrtModel *model) {
    Module *m = record->m;
    const Plan *plan = m->program->plan;
    for (Device device = DEVICE_CPU; device < DEVICE_END; device++) {
        MlrtDevice *entry = &model->devices[runtime_device(device)];
        entry->is_used = plan->uses_device[device];
        memcpy(entry->region_bytes, plan->region_bytes[device], sizeof entry->region_bytes);
        point(record, &entry->constants,
              text_blob(m, "constants", runtime_device(device), &plan->constants[device]));
    }
    for (int i = 0; i < plan->kernels.count; i++)
        model->task_scratch_bytes =
            MAX(model->task_scratch_bytes, m->input->cpu->kernels[i].scratch_bytes);
}

static void fill_gpu_sizes(Record *record, MlrtGpuKernel *kernel, const CudaKernel *source) {
    Record sizes = RECORD(record->m, MlrtDim, source->sizes.count);
    Record words = RECORD(record->m, MlrtVaryingWord, source->words.count);
    for (int i = 0; i < source->sizes.count; i++)
        fill_dim(&sizes, (MlrtDim *)sizes.items + i, source->sizes.items[i]);
    for (int i = 0; i < source->words.count; i++) {
        MlrtVaryingWord *word = (MlrtVaryingWord *)words.items + i;
        word->offset = source->words.items[i].offset;
        fill_dim(&words, &word->value, source->words.items[i].value);
    }
    kernel->size_count = source->sizes.count;
    kernel->word_count = source->words.count;
    point(record, &kernel->sizes, record_finish(&sizes, "gpu_sizes"));
    point(record, &kernel->words, record_finish(&words, "gpu_words"));
}

static LLVMValueRef describe_gpu_kernels(Module *m, const CudaCode *cuda) {
    int count = m->program->plan->kernels.count;
    Record record = RECORD(m, MlrtGpuKernel, count);
    for (int i = 0; i < count; i++) {
        MlrtGpuKernel *kernel = (MlrtGpuKernel *)record.items + i;
        *kernel = cuda->kernels[i].launch;
        fill_gpu_sizes(&record, kernel, &cuda->kernels[i]);
        point_to_string(&record, &kernel->name, kernel->name);
    }
    return record_finish(&record, "gpu_kernels");
}

static LLVMValueRef describe_gpu_images(Module *m, const CudaCode *cuda) {
    Record record = RECORD(m, MlrtGpuImage, cuda->images.count);
    for (int i = 0; i < cuda->images.count; i++) {
        const CudaImage *image = &cuda->images.items[i];
        MlrtGpuImage *entry = (MlrtGpuImage *)record.items + i;
        *entry = (MlrtGpuImage){.architecture = image->architecture,
                                .is_ptx = image->is_ptx,
                                .cuda_version = image->cuda_version,
                                .bytes = (int64_t)image->bytes.length};
        point(&record, &entry->data, text_blob(m, "gpu_image", i, &image->bytes));
    }
    return record_finish(&record, "gpu_images");
}

static void fill_gpu(Record *record, MlrtModel *model, const CudaCode *cuda) {
    Module *m = record->m;
    model->gpu_kernel_count = m->program->plan->kernels.count;
    model->gpu_image_count = cuda->images.count;
    point(record, &model->gpu, LLVMAddGlobal(m->module, m->word, "mlrt_cuda_backend"));
    point(record, &model->gpu_kernels, describe_gpu_kernels(m, cuda));
    point(record, &model->gpu_images, describe_gpu_images(m, cuda));
}

static void fill_entries(Record *record, MlrtModel *model) {
    const Program *program = record->m->program;
    model->entry_count = program->functions.count;
    point(record, &model->entries, describe_entries(record->m));
    model->size_name_count = program->size_names.count;
    VEC_EACH (function, program->functions)
        model->size_slot_count =
            MAX(model->size_slot_count, model->size_name_count + (*function)->data_size_count);
    point(record, &model->size_ranges, describe_ranges(record->m, program->sizes.items[0]));
    point(record, &model->size_names,
          string_table(record->m, "size_names", program->size_names.items,
                       program->size_names.count));
}

static Span loss_span(const Program *program) {
    const Function *train = program_function(program, ENTRY_TRAIN, 0);
    return train ? train->outputs.items[0].span : (Span){0};
}

LLVMValueRef define_descriptor(Module *m) {
    const Program *program = m->program;
    const HostInput *input = m->input;
    Record record = RECORD(m, MlrtModel, 1);
    MlrtModel *model = record.items;

    point_to_string(&record, &model->name, program->name);
    /* Without its folder, so that the bytes do not depend on where the build ran. */
    point_to_string(&record, &model->source_file, basename(program->ctx->path));
    point_to_string(&record, &model->cpu_name, input->target->name);
    point_to_string(&record, &model->cpu_features, input->target->features);
    fill_devices(&record, model);
    point(&record, &model->globals, describe_globals(m, &model->global_count));
    model->debugs = program->ctx->options.debugs;
    model->needs_weights = program->needs_weights;
    model->adapter_setting_count = program->adapter_settings.count;
    point(&record, &model->adapter_settings, describe_adapter(m));
    model->layer_count = program->layers.count;
    point(&record, &model->layers,
          string_table(m, "layers", program->layers.items, program->layers.count));
    model->fault_site_count = program->plan->fault_sites.count;
    point(&record, &model->fault_sites, describe_fault_sites(m));
    fill_source_line(&record, &model->loss_line, loss_span(program));
    fill_groups(&record, model);
    fill_entries(&record, model);
    if (input->weights) {
        model->embedded_weights_bytes = input->weights->bytes;
        VEC_EACH (extent, input->weights->extents)
            model->embedded_weights_bytes += extent->bytes;
        point(&record, &model->embedded_weights, module_blob(m, *input->weights));
    }
    if (program->is_distributed)
        point(&record, &model->transport, LLVMAddGlobal(m->module, m->word, "mlrt_mpi_transport"));
    if (input->cuda)
        fill_gpu(&record, model, input->cuda);
    return record_finish(&record, "model");
}
