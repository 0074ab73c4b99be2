#include "runtime/adapter.h"

#include <string.h>
#include <unistd.h>

#include "runtime/files/scanner.h"

/* A setting is a number: false and null are 0, and a member of an object is `OBJECT.KEY`. */
typedef struct {
    const MlrtModel *model;
    const char *path;
    const char *object; /* the one whose members are being read, or NULL */
    bool *is_found;     /* for each of the model's settings */
} Comparison;

static bool differ(MlrtArena *arena, const Comparison *c, const char *name, double theirs,
                   double ours) {
    return mlrt_fail(arena->error,
                     "%s: the adapter has %s=%g, but the model was exported with %g\n"
                     "help: export the model with this adapter's configuration",
                     c->path, name, theirs, ours);
}

static bool compare(MlrtArena *arena, Comparison *c, const char *name, double value) {
    const MlrtModel *model = c->model;
    for (int64_t i = 0; i < model->adapter_setting_count; i++)
        if (!strcmp(model->adapter_settings[i].name, name)) {
            c->is_found[i] = true;
            return model->adapter_settings[i].value == value ||
                   differ(arena, c, name, value, model->adapter_settings[i].value);
        }
    return value == 0 || differ(arena, c, name, value, 0);
}

static bool scan_setting(MlrtScanner *scanner, const char *key, void *context) {
    Comparison *c = context;
    const char *name = c->object ? mlrt_arena_printf(scanner->arena, "%s.%s", c->object, key) : key;
    double value = mlrt_scan_word(scanner, "true");
    return name &&
           (value || mlrt_scan_word(scanner, "false") || mlrt_scan_word(scanner, "null") ||
            mlrt_scan_number(scanner, &value) ||
            mlrt_fail(scanner->arena->error, "%s: `%s` must be a number, true, false or null",
                      c->path, name)) &&
           compare(scanner->arena, c, name, value);
}

static bool scan_member(MlrtScanner *scanner, const char *key, void *context) {
    Comparison *c = context;
    c->object = strcmp(key, "alpha_pattern") ? NULL : key;
    if (c->object)
        return mlrt_scan_word(scanner, "null") || mlrt_scan_object(scanner, scan_setting, c);
    bool scales =
        !strcmp(key, "lora_alpha") || !strcmp(key, "use_rslora") || !strcmp(key, "use_dora");
    return scales ? scan_setting(scanner, key, c) : mlrt_skip_value(scanner);
}

bool mlrt_compare_adapter(MlrtArena *arena, const MlrtModel *model, const MlrtFile *config) {
    Comparison c = {model, config->path,
                    .is_found = mlrt_allocate(arena, model->adapter_setting_count, sizeof(bool))};
    if (!c.is_found || !mlrt_scan_file(arena, config, scan_member, &c))
        return false;
    for (int64_t i = 0; i < model->adapter_setting_count; i++) {
        const MlrtSetting *setting = &model->adapter_settings[i];
        if (!c.is_found[i] && setting->value != 0)
            return differ(arena, &c, setting->name, 0, setting->value);
    }
    return true;
}

bool mlrt_check_adapter(MlrtArena *arena, const MlrtModel *model, const char *tensors_path) {
    int folder_length = (int)(basename(tensors_path) - tensors_path);
    const char *path =
        mlrt_arena_printf(arena, "%.*sadapter_config.json", folder_length, tensors_path);
    if (arena->error->failed || !model->adapter_setting_count || access(path, F_OK) != 0)
        return !arena->error->failed;
    MlrtFile config;
    return mlrt_map_file(arena, path, &config) && mlrt_compare_adapter(arena, model, &config);
}
