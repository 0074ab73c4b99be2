/* --entry and --size: the entry points that a command runs, and their sizes. */
#include <string.h>

#include "runtime/command/command.h"

static bool reject_entry(MlrtCommand *command) {
    const MlrtModel *model = command->model;
    const MlrtEntry *first = mlrt_next_named_entry(model, mlrt_entry(model, MLRT_ENTRY_INFER));
    mlrt_fail(&command->error, "the model has no entry `%s`\nnote: %s", command->arguments.entry,
              first ? "it has" : "its description has no `entries`");
    for (const MlrtEntry *entry = first; entry; entry = mlrt_next_named_entry(model, entry))
        mlrt_error_append(&command->error, "%s `%s`", entry == first ? "" : ",", entry->name);
    return false;
}

static bool choose_size(MlrtCommand *command, const char *text) {
    const char *equals = strchr(text, '=');
    uint64_t value;
    if (!equals || !mlrt_parse_whole(equals + 1, &value) || value > INT64_MAX)
        return mlrt_fail(&command->error, "--size takes NAME=N with a whole number, not `%s`",
                         text);
    const char *name = mlrt_arena_printf(&command->arena, "%.*s", (int)(equals - text), text);
    int64_t size = name ? mlrt_choose_size(command->model, &command->sizes, name, (int64_t)value,
                                           &command->error)
                        : -1;
    if (size < 0 && !command->model->size_name_count)
        mlrt_error_append(&command->error, "; to change a const, build with --set NAME=VALUE");
    if (size < 0)
        return mlrt_error_prepend(&command->error, "--size: ");
    if (command->given_sizes & mlrt_size_bit(size))
        return mlrt_fail(&command->error, "--size gives `%s` twice", name);
    command->given_sizes |= mlrt_size_bit(size);
    return true;
}

bool mlrt_trains(const MlrtCommand *command) {
    const MlrtArguments *arguments = &command->arguments;
    return mlrt_entry(command->model, MLRT_ENTRY_TRAIN) &&
           (arguments->verb == MLRT_TRAIN ||
            (arguments->verb == MLRT_BENCH && !arguments->infer && !arguments->entry));
}

static bool choose_entry(MlrtCommand *command, MlrtVerb verb, const MlrtEntry *declared) {
    const MlrtModel *model = command->model;
    if (!declared)
        return true;
    const MlrtEntry *variant = mlrt_variant_for(model, declared, command->sizes.values);
    if (!variant && mlrt_trains(command))
        return mlrt_fail(&command->error,
                         "--size: training takes only %s\nhelp: give the size a range in `sizes`, "
                         "in place of a list",
                         mlrt_sizes_text(&command->arena, model, declared));
    command->entries[verb] =
        mlrt_entry_at(&command->arena, model, variant ? variant : declared, &command->sizes);
    return command->entries[verb] != NULL;
}

static bool choose_training_entries(MlrtCommand *command) {
    return choose_entry(command, MLRT_EVAL, mlrt_entry(command->model, MLRT_ENTRY_EVAL)) &&
           choose_entry(command, MLRT_TRAIN, mlrt_entry(command->model, MLRT_ENTRY_TRAIN));
}

bool mlrt_choose_entries(MlrtCommand *command) {
    const MlrtModel *model = command->model;
    const MlrtArguments *arguments = &command->arguments;
    const MlrtEntry *infer = arguments->entry ? mlrt_inference_named(model, arguments->entry)
                                              : mlrt_entry(model, MLRT_ENTRY_INFER);
    if (!infer)
        return reject_entry(command);
    command->sizes = mlrt_usual_sizes(model, infer);
    for (int i = 0; i < arguments->sizes.count; i++)
        if (!choose_size(command, arguments->sizes.items[i]))
            return false;
    return choose_entry(command, MLRT_INFER, infer) && choose_training_entries(command);
}

bool mlrt_keep_sizes(MlrtCommand *command, uint64_t kept, const MlrtSizes *sizes) {
    const MlrtModel *model = command->model;
    for (int64_t i = 0; i < model->size_name_count; i++)
        if (kept & ~command->given_sizes & mlrt_size_bit(i) &&
            mlrt_choose_size(model, &command->sizes, model->size_names[i], sizes->values[i],
                             &command->error) < 0)
            return mlrt_error_prepend(&command->error, "the checkpoint's --size: ");
    command->given_sizes |= kept;
    return choose_training_entries(command);
}
