/*
 * Gives each input to every reader of data, of an index of shards and of an adapter's settings, and
 * then to `--data` in all its forms, for a model with one input and one target.
 */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "runtime/adapter.h"
#include "runtime/command/dataset.h"
#include "runtime/files/formats.h"
#include "runtime/files/idx.h"
#include "runtime/files/npy.h"
#include "runtime/files/npz.h"
#include "runtime/files/raw.h"
#include "runtime/files/shard_index.h"
#include "tests/fuzz/fuzz.h"

static const MlrtInput inputs[] = {
    {.tensor = {"x", MLRT_F32, 2, (const int64_t[]){2, 3}}},
    {.tensor = {"y", MLRT_I64, 1, (const int64_t[]){2}}, .is_target = true},
};

/* A refusal must come with a message, in which no name from the file has a control character. */
static bool judge(bool is_accepted, MlrtError *error) {
    if (is_accepted == error->failed || (error->failed && strpbrk(error->message, "\033\r\b")))
        abort();
    error->failed = false;
    return is_accepted;
}

static void read_as_every_type(const MlrtArray *array) {
    bool is_known = array->tensor.dtype != MLRT_UNKNOWN_TYPE;
    int64_t count = is_known ? mlrt_element_count(&array->tensor) : 0;
    for (int dtype = MLRT_BOOL; dtype <= MLRT_C64; dtype++) {
        MlrtError error = {0};
        void *converted = malloc(count * mlrt_types[dtype].bytes + 1);
        bool is_read = judge(mlrt_array_read(array, 0, count, dtype, converted, &error), &error);
        if (is_read != mlrt_array_check(array, dtype, &error))
            abort();
        free(converted);
    }
}

static void read_containers(MlrtArena *arena, const MlrtFile *file) {
    MlrtSafetensors contents;
    if (judge(mlrt_parse_safetensors(arena, file, &contents), arena->error))
        for (int64_t i = 0; i < contents.count; i++)
            read_as_every_type(mlrt_find_array(&contents, contents.arrays[i].tensor.name));
    MlrtNpz archive;
    MlrtArray array;
    if (judge(mlrt_parse_npz(arena, file, &archive), arena->error))
        for (int64_t i = 0; i < archive.count; i++)
            if (judge(mlrt_read_member(arena, &archive, &archive.members[i], &array), arena->error))
                read_as_every_type(&array);
    judge(mlrt_parse_shard_index(arena, file, &(MlrtShardIndex){0}), arena->error);
}

static void read_adapter(MlrtArena *arena, const MlrtFile *file) {
    static const MlrtSetting settings[] = {{"lora_alpha", 16}, {"alpha_pattern.q", 4}};
    static const MlrtModel model = {.adapter_setting_count = 2, .adapter_settings = settings};
    judge(mlrt_compare_adapter(arena, &model, file), arena->error);
}

static void read_arrays(MlrtArena *arena, const MlrtFile *file) {
    MlrtArray array;
    if (judge(mlrt_parse_npy(arena, file, "x", &array), arena->error))
        read_as_every_type(&array);
    if (judge(mlrt_parse_idx(arena, file, "x", &array), arena->error))
        read_as_every_type(&array);
    int64_t skip = file->bytes % 3;
    MlrtRawView view = {file->bytes / 3 % MLRT_TYPE_COUNT, skip, .longest_skip = skip, .unit = 3};
    if (mlrt_may_be_raw(file, &view) &&
        judge(mlrt_cut_raw(arena, file, &view, &inputs->tensor, &array), arena->error))
        read_as_every_type(&array);
    judge(mlrt_refuse_format(file, "what is wanted", arena->error), arena->error);
}

/* Takes the first and last batches of an epoch, in order and shuffled. */
static void take_batches(MlrtDataset *dataset) {
    MlrtError *error = &dataset->command->error;
    for (int pass = 0; pass < 2 && dataset->batches > 0; pass++) {
        for (int64_t number = dataset->batches - 1; number < dataset->batches + 3; number++) {
            MlrtBatch batch = mlrt_batch_at(dataset, number);
            judge(mlrt_batch_inputs(dataset, &batch) != NULL, error);
        }
        if (dataset->verb == MLRT_TRAIN)
            mlrt_shuffle_dataset(dataset, 1);
    }
}

static void open_as_data(const char *path, const char *const *forms, MlrtVerb verb) {
    static const MlrtEntry entries[] = {
        {.name = "infer", .kind = MLRT_ENTRY_INFER, .input_count = 1, .inputs = inputs},
        {.name = "train", .kind = MLRT_ENTRY_TRAIN, .input_count = 2, .inputs = inputs},
    };
    static const MlrtModel model = {.entry_count = MLRT_COUNT_OF(entries), .entries = entries};
    /* Only rank 0 prints notes. */
    MlrtCommand command = {.model = &model, .arena.error = &command.error, .place.rank = 1};
    if (!mlrt_choose_entries(&command))
        abort();
    const char *texts[4];
    MlrtStrings sources = {texts, 0};
    for (; *forms; forms++) {
        const char *at = strchr(*forms, '@');
        texts[sources.count++] =
            mlrt_arena_printf(&command.arena, "%.*s%s%s", (int)(at - *forms), *forms, path, at + 1);
    }
    MlrtDataset dataset;
    if (judge(mlrt_open_dataset(&dataset, &command, &sources, verb), &command.error) &&
        judge(mlrt_report_short_batch(&dataset), &command.error))
        take_batches(&dataset);
    mlrt_arena_free(&command.arena);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    MlrtError error = {0};
    MlrtArena arena = {.error = &error};
    MlrtFile file = {"input", (const char *)data, (int64_t)size};
    read_containers(&arena, &file);
    read_adapter(&arena, &file);
    read_arrays(&arena, &file);
    mlrt_arena_free(&arena);

    int descriptor = memfd_create("input", 0);
    if (write(descriptor, data, size) != (ssize_t)size)
        abort();
    MlrtPhrase path = mlrt_phrase("/proc/self/fd/%d", descriptor);
    open_as_data(path.text, (const char *[]){"@", "@", NULL}, MLRT_TRAIN);
    open_as_data(path.text, (const char *[]){"x=@", "x=@", NULL}, MLRT_INFER);
    open_as_data(path.text, (const char *[]){"x=@:uint16", "x=@:int8+1", NULL}, MLRT_INFER);
    close(descriptor);
    return 0;
}
