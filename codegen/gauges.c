/* The table of an entry point's gauges, for `--debug`. */
#include "codegen/gauges.h"

#include <math.h>

#include "ir/gauges.h"

static void fill_gauge(Record *record, MlrtGauge *entry, const Gauge *gauge) {
    Module *m = record->m;
    *entry = (MlrtGauge){.kind = gauge->kind,
                         .absorbs = gauge->absorbs,
                         .phase = gauge->origin->phase,
                         .operand_count = gauge->operands.count,
                         .place = -1,
                         .range = {INFINITY, -INFINITY, -INFINITY}};
    if (gauge->device) {
        entry->device = runtime_device(gauge->device);
        entry->place = gauge->place;
    }
    if (gauge->constant && isnan(*gauge->constant))
        entry->range.nan = NAN;
    else if (gauge->constant)
        entry->range.low = entry->range.high = *gauge->constant;
    int64_t *operands = NEW_ARRAY(m->arena, int64_t, gauge->operands.count);
    for (int i = 0; i < gauge->operands.count; i++)
        operands[i] = gauge->operands.items[i];
    point(record, &entry->operands, number_table(m, "operands", operands, gauge->operands.count));
    point_to_string(record, &entry->name, gauge->name);
    point_to_string(record, &entry->shape, shape_text(m->arena, gauge->type.shape));
    point_to_string(record, &entry->module, origin_module(gauge->origin));
    fill_source_line(record, &entry->where, gauge->origin->span);
}

static LLVMValueRef describe_results(Module *m, const Gauges *gauges) {
    Record record = RECORD(m, MlrtGaugedResult, gauges->results.count);
    MlrtGaugedResult *entry = record.items;
    VEC_EACH (result, gauges->results) {
        *entry = (MlrtGaugedResult){.gauge = result->gauge, .tolerance = result->tolerance};
        point_to_string(&record, &entry++->name, result->name);
    }
    return record_finish(&record, "gauged_results");
}

static LLVMValueRef describe_each_gauge(Module *m, const Gauges *gauges) {
    Record record = RECORD(m, MlrtGauge, gauges->all.count);
    MlrtGauge *entry = record.items;
    VEC_EACH (gauge, gauges->all)
        fill_gauge(&record, entry++, gauge);
    return record_finish(&record, "gauges");
}

LLVMValueRef describe_gauges(Module *m, const Gauges *gauges) {
    if (!gauges)
        return NULL;
    Record record = RECORD(m, MlrtGauges, 1);
    MlrtGauges *table = record.items;
    *table = (MlrtGauges){.count = gauges->all.count, .result_count = gauges->results.count};
    for (Device device = DEVICE_CPU; device < DEVICE_END; device++) {
        const Global *ranges = gauges->ranges[device];
        if (!ranges)
            continue;
        table->offsets[runtime_device(device)] = ranges->offset;
        table->bytes[runtime_device(device)] = type_bytes(ranges->type);
    }
    point(&record, &table->all, describe_each_gauge(m, gauges));
    point(&record, &table->results, describe_results(m, gauges));
    return record_finish(&record, "gauge_table");
}
