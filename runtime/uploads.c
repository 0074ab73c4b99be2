#include "runtime/uploads.h"

#include <string.h>

/* A smaller upload takes less time than it costs to run it beside the previous step. */
#define AHEAD_BYTES (64 * MLRT_KIB)
/* Data may take this fraction of the memory that a GPU has free. */
enum { RESIDENT_FRACTION = 4 };

typedef struct Resident {
    struct Resident *next;
    const char *host;
    int64_t device, bytes;
    char *copy;
} Resident;

/* Both are laid out like the device's inputs region. */
typedef struct {
    char *pinned, *staging;
} Relay;

typedef struct MlrtUploads {
    Resident *residents;
    const MlrtEntry *entry; /* the last one with uploads */
    Relay relays[MLRT_SLOTS][MLRT_MAX_DEVICES];
    const char *placed[]; /* for each upload of `entry`: the resident batch that is already there */
} Uploads;

static int64_t inputs_bytes(const MlrtEngine *engine, int64_t device) {
    return engine->model->devices[device].region_bytes[MLRT_REGION_INPUTS];
}

static char *pinned_buffer(MlrtEngine *engine, int slot, int64_t device) {
    Relay *relay = &engine->uploads->relays[slot][device];
    if (!relay->pinned && inputs_bytes(engine, device) > 0)
        relay->pinned =
            engine->model->gpu->allocate_pinned(engine->frame.gpu, inputs_bytes(engine, device));
    return relay->pinned;
}

bool mlrt_uploads_create(MlrtEngine *engine) {
    const MlrtModel *model = engine->model;
    int64_t inputs = 0;
    MLRT_EACH_ENTRY (entry, model)
        inputs = MAX(inputs, entry->input_count);
    size_t placed_bytes = inputs * engine->device_count * sizeof(char *);
    engine->uploads = mlrt_allocate(&engine->arena, 1, sizeof(Uploads) + placed_bytes);
    /* The library allocates nothing in a step. A command, whose data may be resident, waits. */
    for (int i = 1; engine->uploads && !engine->settings.runs_ahead && i < engine->device_count;
         i++)
        pinned_buffer(engine, 0, engine->devices[i]);
    return !engine->error->failed;
}

void mlrt_uploads_destroy(MlrtEngine *engine) {
    const MlrtGpuBackend *backend = engine->model->gpu;
    if (!engine->uploads)
        return;
    for (Resident *resident = engine->uploads->residents; resident; resident = resident->next)
        backend->release(engine->frame.gpu, resident->device, resident->copy);
    for (int slot = 0; slot < MLRT_SLOTS; slot++)
        for (int device = 1; device < MLRT_MAX_DEVICES; device++) {
            const Relay *relay = &engine->uploads->relays[slot][device];
            if (relay->staging)
                backend->release(engine->frame.gpu, device, relay->staging);
            if (relay->pinned)
                backend->release_pinned(engine->frame.gpu, relay->pinned);
        }
}

static Resident *find_resident(const Uploads *uploads, int64_t device, const char *host,
                               int64_t bytes) {
    for (Resident *resident = uploads->residents; resident; resident = resident->next)
        if (resident->device == device && bytes <= resident->bytes &&
            (uintptr_t)host - (uintptr_t)resident->host <= (uintptr_t)(resident->bytes - bytes))
            return resident;
    return NULL;
}

bool mlrt_keep_resident(MlrtEngine *engine, const MlrtEntry *entry, int64_t input, const char *host,
                        int64_t bytes) {
    const MlrtGpuBackend *backend = engine->model->gpu;
    for (int64_t i = 0; bytes > 0 && i < entry->upload_count; i++) {
        int64_t device = entry->uploads[i].device;
        if (entry->uploads[i].input != input ||
            bytes > backend->free_bytes(engine->frame.gpu, device) / RESIDENT_FRACTION)
            continue;
        Resident *resident = mlrt_allocate(&engine->arena, 1, sizeof *resident);
        char *copy = resident ? backend->allocate(engine->frame.gpu, device, bytes) : NULL;
        if (!copy)
            return false;
        *resident = (Resident){.next = engine->uploads->residents,
                               .host = host,
                               .device = device,
                               .bytes = bytes,
                               .copy = copy};
        engine->uploads->residents = resident;
        backend->write(engine->frame.gpu, device, copy, host, bytes);
    }
    return !engine->error->failed;
}

bool mlrt_is_resident(const MlrtEngine *engine, const char *host) {
    const Resident *resident = engine->uploads ? engine->uploads->residents : NULL;
    while (resident && resident->host != host)
        resident = resident->next;
    return resident != NULL;
}

static void relay_input(MlrtEngine *engine, const MlrtUpload *upload, char *to, const char *host,
                        int64_t bytes, int slot) {
    const MlrtGpuBackend *backend = engine->model->gpu;
    MlrtGpu *gpu = engine->frame.gpu;
    int64_t device = upload->device;
    Relay *relay = &engine->uploads->relays[slot][device];
    if (!pinned_buffer(engine, slot, device))
        return;
    char *pinned = memcpy(relay->pinned + upload->offset, host, bytes);
    if (engine->slot_count == 1 || bytes < AHEAD_BYTES) {
        backend->upload(gpu, device, to, pinned, bytes);
        return;
    }
    if (!relay->staging)
        relay->staging = backend->allocate(gpu, device, inputs_bytes(engine, device));
    if (!relay->staging)
        return;
    backend->upload_ahead(gpu, device, relay->staging + upload->offset, pinned, bytes);
    backend->move(gpu, device, to, relay->staging + upload->offset, bytes);
}

void mlrt_upload_inputs(MlrtEngine *engine, const MlrtEntry *entry, const void *const *inputs,
                        int slot) {
    Uploads *uploads = engine->uploads;
    if (entry->upload_count > 0 && uploads->entry != entry) {
        uploads->entry = entry;
        memset(uploads->placed, 0, entry->upload_count * sizeof *uploads->placed);
    }
    for (int64_t i = 0; i < entry->upload_count && !engine->error->failed; i++) {
        const MlrtUpload *upload = &entry->uploads[i];
        const char *host = inputs[upload->input];
        const MlrtInput *input = &entry->inputs[upload->input];
        int64_t bytes = mlrt_port_bytes(&input->tensor, input->dims, engine->frame.sizes);
        if (bytes == 0 || host == uploads->placed[i])
            continue;
        char *to = engine->frame.regions[upload->device][MLRT_REGION_INPUTS] + upload->offset;
        const Resident *resident = find_resident(uploads, upload->device, host, bytes);
        uploads->placed[i] = resident ? host : NULL;
        if (resident)
            engine->model->gpu->move(engine->frame.gpu, upload->device, to,
                                     resident->copy + (host - resident->host), bytes);
        else
            relay_input(engine, upload, to, host, bytes, slot);
    }
}
