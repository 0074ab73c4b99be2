/* `info` and --help: what the model takes, gives and holds. Neither needs a GPU. */
#include <inttypes.h>

#include "runtime/command/command.h"
#include "runtime/files/scanner.h"

static const char *const region_names[MLRT_REGION_COUNT] = {
    [MLRT_REGION_WEIGHTS] = "weights",     [MLRT_REGION_DERIVED] = "derived",
    [MLRT_REGION_STATE] = "state",         [MLRT_REGION_OPTIMIZER] = "optimizer",
    [MLRT_REGION_GRADIENTS] = "gradients", [MLRT_REGION_CONSTANTS] = "constants",
    [MLRT_REGION_CONTROL] = "control",     [MLRT_REGION_FAULTS] = "faults",
    [MLRT_REGION_INPUTS] = "inputs",       [MLRT_REGION_SCRATCH] = "scratch",
};

static const char *const kind_names[] = {
    [MLRT_PARAMETER] = "parameters", [MLRT_BUFFER] = "buffers", [MLRT_STATE] = "state"};

/* A titled list of tensors, as text or as a member of a JSON object. */
typedef struct {
    bool is_json;
    const char *title;
    int64_t count;
} List;

static List begin_list(bool is_json, const char *title) {
    if (is_json)
        printf(",\n \"%s\": [", title);
    return (List){.is_json = is_json, .title = title};
}

static void begin_item(List *list, const MlrtTensor *tensor) {
    if (!list->is_json) {
        if (list->count++ == 0)
            printf("\n%s:\n", list->title);
        printf("  %-32s %s", mlrt_printable(tensor->name).text, mlrt_type_phrase(tensor).text);
        return;
    }
    printf("%s\n  {\"name\": ", list->count++ ? "," : "");
    mlrt_print_json_string(stdout, tensor->name);
    printf(", \"dtype\": \"%s\", \"shape\": %s", mlrt_types[tensor->dtype].name,
           mlrt_shape_phrase(tensor).text);
}

static void print_device(const List *list, int64_t device) {
    printf(list->is_json ? ", \"device\": \"%s\"" : " on %s", mlrt_device_phrase(device).text);
}

static void end_item(const List *list) {
    putchar(list->is_json ? '}' : '\n');
}

static void end_list(const List *list) {
    if (list->is_json)
        putchar(']');
}

static void print_inputs(const MlrtEntry *entry, bool are_targets, bool is_json) {
    List list = begin_list(is_json, are_targets ? "targets" : "inputs");
    for (int64_t i = 0; entry && i < entry->input_count; i++)
        if (entry->inputs[i].is_target == are_targets) {
            begin_item(&list, &entry->inputs[i].tensor);
            end_item(&list);
        }
    end_list(&list);
}

static void print_outputs(const MlrtEntry *entry, bool is_json) {
    List list = begin_list(is_json, "outputs");
    for (int64_t i = 0; i < entry->output_count; i++) {
        begin_item(&list, &entry->outputs[i].tensor);
        print_device(&list, entry->outputs[i].device);
        end_item(&list);
    }
    end_list(&list);
}

static void print_named_entries(const MlrtModel *model, bool is_json) {
    const MlrtEntry *first = mlrt_next_named_entry(model, mlrt_entry(model, MLRT_ENTRY_INFER));
    List list = begin_list(is_json, "entries");
    for (const MlrtEntry *entry = first; entry; entry = mlrt_next_named_entry(model, entry)) {
        if (is_json)
            printf("%s\n {\"name\": \"%s\"", entry == first ? "" : ",", entry->name);
        else
            printf("\nthe entry `%s`\n", entry->name);
        print_inputs(entry, false, is_json);
        print_outputs(entry, is_json);
        fputs(is_json ? "}" : "", stdout);
    }
    end_list(&list);
}

static void print_global(List *list, const MlrtGlobal *global) {
    begin_item(list, &global->tensor);
    print_device(list, global->device);
    if (global->kind == MLRT_PARAMETER && list->is_json) {
        printf(", \"trainable\": %s, \"aliases\": [", global->is_trainable ? "true" : "false");
        for (int64_t i = 0; i < global->alias_count; i++) {
            fputs(i ? ", " : "", stdout);
            mlrt_print_json_string(stdout, global->aliases[i]);
        }
        putchar(']');
    } else if (global->kind == MLRT_PARAMETER) {
        fputs(global->is_trainable ? "" : ", frozen", stdout);
        for (int64_t i = 0; i < global->alias_count; i++)
            printf(", also %s", mlrt_printable(global->aliases[i]).text);
    }
    end_item(list);
}

static void print_globals(const MlrtModel *model, int kind, bool is_json) {
    List list = begin_list(is_json, kind_names[kind]);
    for (int64_t i = 0; i < model->global_count; i++)
        if (model->globals[i].kind == kind && (kind != MLRT_STATE || model->globals[i].size == 0))
            print_global(&list, &model->globals[i]);
    end_list(&list);
}

static void print_sizes(MlrtArena *arena, const MlrtModel *model, bool is_json) {
    const MlrtEntry *first = mlrt_entry(model, MLRT_ENTRY_INFER);
    if (is_json || model->size_name_count)
        fputs(is_json ? ",\n \"sizes\": [" : "\nsizes:\n", stdout);
    int count = 0;
    for (const MlrtEntry *entry = first; entry && model->size_name_count;
         entry = mlrt_next_combination(model, entry)) {
        if (!is_json) {
            printf("  %s\n", mlrt_sizes_text(arena, model, entry));
            continue;
        }
        printf("%s{", count++ ? ", " : "");
        for (int64_t i = 0; i < model->size_name_count; i++) {
            fputs(i ? ", " : "", stdout);
            mlrt_print_json_string(stdout, model->size_names[i]);
            printf(": %" PRId64, entry->ranges[i].usual);
        }
        putchar('}');
    }
    fputs(is_json ? "]" : "", stdout);
}

static void print_ranges_as_json(const MlrtModel *model) {
    fputs(",\n \"ranges\": {", stdout);
    for (int64_t i = 0, count = 0; i < model->size_name_count; i++) {
        if (mlrt_is_listed(model, i))
            continue;
        fputs(count++ ? ", " : "", stdout);
        mlrt_print_json_string(stdout, model->size_names[i]);
        printf(": {\"min\": %" PRId64 ", \"max\": %" PRId64 "}", model->size_ranges[i].min,
               model->size_ranges[i].max);
    }
    putchar('}');
}

static void print_launch(const List *list, const MlrtLaunch *launch) {
    if (list->is_json)
        printf("%s\n  {\"kernel\": \"%s\", \"device\": \"%s\", \"line\": %" PRId64
               ", \"flops\": %.0f, \"bytes\": %.0f}",
               list->count ? "," : "", launch->kernel, mlrt_device_phrase(launch->device).text,
               launch->where.line, launch->flops, launch->bytes);
    else
        printf("  %-32s %-7s %14.0f FLOPs %12.0f bytes\n", launch->kernel,
               mlrt_device_phrase(launch->device).text, launch->flops, launch->bytes);
}

static void print_launches(const MlrtEntry *entry, bool trains, bool is_json) {
    List list = begin_list(is_json, trains ? "train_launches" : "infer_launches");
    MlrtLaunch all = {0};
    if (!is_json)
        printf("\nlaunches of %s:\n", trains ? "a training step" : "inference");
    for (; list.count < entry->launch_count; list.count++) {
        print_launch(&list, &entry->launches[list.count]);
        all.flops += entry->launches[list.count].flops;
        all.bytes += entry->launches[list.count].bytes;
    }
    if (!is_json)
        printf("  all %-36" PRId64 " %14.0f FLOPs %12.0f bytes\n", list.count, all.flops,
               all.bytes);
    end_list(&list);
}

static void print_memory(const MlrtModel *model, int device, bool trains, bool is_json) {
    MlrtSettings settings = {.trains = trains, .infers = !trains};
    int64_t total = 0;
    for (int region = 0; region < MLRT_REGION_COUNT; region++)
        total += mlrt_region_bytes(model, settings, device, region);
    const char *use = trains ? "train" : "infer";
    if (is_json)
        printf(", \"%s\": {\"total\": %" PRId64, use, total);
    else
        printf("  %-7s to %s: %s", mlrt_device_phrase(device).text, use,
               mlrt_bytes_phrase(total).text);
    for (int region = 0; region < MLRT_REGION_COUNT; region++) {
        int64_t bytes = mlrt_region_bytes(model, settings, device, region);
        if (is_json)
            printf(", \"%s\": %" PRId64, region_names[region], bytes);
        else if (bytes >= MLRT_KIB)
            printf(", %s %s", region_names[region], mlrt_bytes_phrase(bytes).text);
    }
    putchar(is_json ? '}' : '\n');
}

static void print_devices(const MlrtModel *model, bool is_json) {
    fputs(is_json ? ",\n \"devices\": [" : "\nplanned memory:\n", stdout);
    for (int device = 0, count = 0; device < MLRT_MAX_DEVICES; device++) {
        if (!model->devices[device].is_used)
            continue;
        if (is_json)
            printf("%s\n  {\"name\": \"%s\"", count++ ? "," : "", mlrt_device_phrase(device).text);
        print_memory(model, device, false, is_json);
        if (mlrt_entry(model, MLRT_ENTRY_TRAIN))
            print_memory(model, device, true, is_json);
        fputs(is_json ? "}" : "", stdout);
    }
    fputs(is_json ? "]" : "", stdout);
}

static void print_summary(const MlrtModel *model, bool is_json) {
    int64_t count = 0;
    for (int64_t i = 0; i < model->global_count; i++)
        if (model->globals[i].kind == MLRT_PARAMETER)
            count += mlrt_element_count(&model->globals[i].tensor);
    if (!is_json) {
        printf("%s: %" PRId64 " parameter%s%s, built from %s for %s by mlower " MLRT_VERSION "\n",
               model->name, count, mlrt_plural(count, "s"),
               model->embedded_weights ? " (embedded)" : "",
               mlrt_printable(model->source_file).text, model->cpu_name);
        return;
    }
    printf("{\"name\": \"%s\", \"mlower\": \"" MLRT_VERSION "\", \"cpu\": \"%s\", ", model->name,
           model->cpu_name);
    printf("\"parameter_count\": %" PRId64 ", \"embedded_weights\": %s", count,
           model->embedded_weights ? "true" : "false");
}

bool mlrt_info_command(MlrtCommand *command) {
    const MlrtModel *model = command->model;
    bool is_json = command->arguments.json;
    const MlrtEntry *infer = mlrt_verb_entry(command, MLRT_INFER);
    const MlrtEntry *train = mlrt_verb_entry(command, MLRT_TRAIN);
    print_summary(model, is_json);
    print_inputs(infer, false, is_json);
    print_inputs(train ? train : mlrt_verb_entry(command, MLRT_EVAL), true, is_json);
    print_outputs(infer, is_json);
    for (int kind = 0; kind < MLRT_COUNT_OF(kind_names); kind++)
        print_globals(model, kind, is_json);
    print_sizes(&command->arena, model, is_json);
    if (is_json)
        print_ranges_as_json(model);
    print_named_entries(model, is_json);
    if (is_json || !train)
        print_launches(infer, false, is_json);
    if (train)
        print_launches(train, true, is_json);
    print_devices(model, is_json);
    fputs(is_json ? "}\n" : "", stdout);
    return true;
}

void mlrt_print_help(const MlrtCommand *command) {
    const MlrtEntry *infer = mlrt_verb_entry(command, MLRT_INFER);
    MlrtVerb verb = command->arguments.verb;
    mlrt_print_usage(stdout, command->model, &command->arguments);
    print_inputs(infer, false, false);
    if (verb == MLRT_INFER)
        print_outputs(infer, false);
    else
        print_inputs(mlrt_verb_entry(command, verb == MLRT_TRAIN ? MLRT_TRAIN : MLRT_EVAL), true,
                     false);
    if (verb > MLRT_EVAL || infer->input_count == 0)
        return;
    const char *name = infer->inputs->tensor.name;
    printf(
        "\nThose are the shapes of one batch; the data may have any number of rows. D is one of:\n"
        "  FILE.safetensors or FILE.npz, with a tensor of each name\n"
        "  NAME=FILE for a .npy or IDX file, as in %s=%s.npy\n"
        "  NAME=FILE:DTYPE[+SKIP] for raw numbers, as in %s=%s.bin:uint16\n"
        "A tensor that is given again is a further shard.\n",
        name, name, name, name);
}
