/*
 * An event file is a run of records: a length, its checksum, an `Event` in the wire format of
 * Protocol Buffers, and its checksum. These are the fields in use, with their numbers:
 *
 *   Event { 1 wall_time, 2 step, and one of
 *           3 file_version
 *           5 summary { 1 value { 1 tag, 2 simple_value } }
 *           7 session_log { 1 status } }
 */
#include "runtime/files/events.h"

#include <errno.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

enum { VARINT = 0, FIXED64 = 1, SIZED = 2, FIXED32 = 5 };

/* Each is a field's number and how it is written. */
enum {
    EVENT_WALL_TIME = 1 << 3 | FIXED64,
    EVENT_STEP = 2 << 3 | VARINT,
    EVENT_FILE_VERSION = 3 << 3 | SIZED,
    EVENT_SUMMARY = 5 << 3 | SIZED,
    EVENT_SESSION_LOG = 7 << 3 | SIZED,
    SUMMARY_VALUE = 1 << 3 | SIZED,
    VALUE_TAG = 1 << 3 | SIZED,
    VALUE_SIMPLE = 2 << 3 | FIXED32,
    SESSION_STATUS = 1 << 3 | VARINT,
};

enum { STATUS_START = 1 };

static void put(MlrtEventFile *events, const void *data, uint64_t bytes) {
    mlrt_checksum_add(events->checksum, data, (int64_t)bytes);
    fwrite(data, 1, bytes, events->file);
}

/* That of all since the last one, masked as the format asks. */
static void put_checksum(MlrtEventFile *events) {
    uint32_t value = events->checksum->value, masked = (value >> 15 | value << 17) + 0xa282ead8;
    fwrite(&masked, sizeof masked, 1, events->file);
    events->checksum->value = 0;
}

/* A field's key, then its number or its length, seven bits to a byte. */
static void put_field(MlrtEventFile *events, uint8_t key, uint64_t number) {
    put(events, &key, 1);
    do {
        uint8_t byte = (number & 0x7f) | (number > 0x7f) << 7;
        put(events, &byte, 1);
    } while (number >>= 7);
}

static uint64_t field_bytes(uint64_t number) {
    uint64_t bytes = 2;
    while (number >>= 7)
        bytes++;
    return bytes;
}

static struct timespec wall_time(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return now;
}

/* All of a record up to the contents of its last field, which take so many bytes. */
static void begin_event(MlrtEventFile *events, int64_t step, uint8_t key, uint64_t bytes) {
    struct timespec now = wall_time();
    double seconds = (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
    uint64_t length = 1 + sizeof seconds + field_bytes(step) + field_bytes(bytes) + bytes;
    put(events, &length, sizeof length);
    put_checksum(events);
    put(events, &(uint8_t){EVENT_WALL_TIME}, 1);
    put(events, &seconds, sizeof seconds);
    put_field(events, EVENT_STEP, step);
    put_field(events, key, bytes);
}

void mlrt_add_scalar_event(MlrtEventFile *events, int64_t step, MlrtTag tag, double value) {
    float simple = (float)value;
    int parts = 0;
    uint64_t tag_bytes = 0;
    for (; parts < MLRT_COUNT_OF(tag.parts) && tag.parts[parts]; parts++)
        tag_bytes += (parts > 0) + strlen(tag.parts[parts]);
    uint64_t value_bytes = field_bytes(tag_bytes) + tag_bytes + 1 + sizeof simple;
    begin_event(events, step, EVENT_SUMMARY, field_bytes(value_bytes) + value_bytes);
    put_field(events, SUMMARY_VALUE, value_bytes);
    put_field(events, VALUE_TAG, tag_bytes);
    for (int i = 0; i < parts; i++) {
        put(events, "/", i > 0);
        put(events, tag.parts[i], strlen(tag.parts[i]));
    }
    put(events, &(uint8_t){VALUE_SIMPLE}, 1);
    put(events, &simple, sizeof simple);
    put_checksum(events);
}

static void put_header(MlrtEventFile *events, int64_t first_step) {
    static const char version[] = "brain.Event:2";
    begin_event(events, 0, EVENT_FILE_VERSION, strlen(version));
    put(events, version, strlen(version));
    put_checksum(events);
    begin_event(events, first_step, EVENT_SESSION_LOG, field_bytes(STATUS_START));
    put_field(events, SESSION_STATUS, STATUS_START);
    put_checksum(events);
}

/* Makes each folder on the way to a file. */
static bool make_folders(char *path) {
    for (char *slash = path; (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        bool exists = !mkdir(path, 0777) || errno == EEXIST;
        *slash = '/';
        if (!exists)
            return false;
    }
    return true;
}

bool mlrt_open_events(MlrtEventFile *events, MlrtArena *arena, const char *folder,
                      int64_t first_step) {
    /* TensorBoard reads a folder's files in the order of their names. */
    struct timespec now = wall_time();
    char *path = mlrt_arena_printf(arena, "%s/events.out.tfevents.%010lld.%09ld.%d", folder,
                                   (long long)now.tv_sec, now.tv_nsec, getpid());
    *events = (MlrtEventFile){path, .checksum = mlrt_allocate(arena, 1, sizeof(MlrtChecksum))};
    if (!path || !events->checksum)
        return false;
    events->file = make_folders(path) ? fopen(path, "wxe") : NULL;
    if (!events->file)
        return mlrt_fail(arena->error, "cannot write in %s: %s", folder, strerror(errno));
    mlrt_checksum_start_castagnoli(events->checksum);
    put_header(events, first_step);
    return true;
}
