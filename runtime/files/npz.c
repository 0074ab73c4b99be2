/*
 * A zip archive is read from its end, where a record points to the directory of its members. A
 * 32-bit field that is all ones has its value in a Zip64 record or extra field.
 */
#include "runtime/files/npz.h"

#include <string.h>

#include "runtime/files/npy.h"

#define LOCAL_MAGIC "PK\3\4"
#define ENTRY_MAGIC "PK\1\2"
#define END_MAGIC "PK\5\6"
#define END64_MAGIC "PK\6\6"
#define LOCATOR_MAGIC "PK\6\7"
#define EXTENSION ".npy"

/* The offsets of fields in each kind of record, and its size before any name. */
enum { LOCAL_NAME_LENGTH = 26, LOCAL_EXTRA_LENGTH = 28, LOCAL_BYTES = 30 };
enum { END_DIRECTORY_BYTES = 12, END_DIRECTORY = 16, END_BYTES = 22, MAX_COMMENT_BYTES = 0xffff };
enum { LOCATOR_END64 = 8, LOCATOR_BYTES = 20, END64_DIRECTORY_BYTES = 40, END64_DIRECTORY = 48 };
enum {
    ENTRY_FLAGS = 8,
    ENTRY_METHOD = 10,
    ENTRY_PACKED_SIZE = 20,
    ENTRY_SIZE = 24,
    ENTRY_NAME_LENGTH = 28,
    ENTRY_EXTRA_LENGTH = 30,
    ENTRY_COMMENT_LENGTH = 32,
    ENTRY_OFFSET = 42,
    ENTRY_BYTES = 46,
};
enum { IS_ENCRYPTED = 1, ZIP64_TAG = 1, EXTRA_HEADER_BYTES = 4 };

/* An offset or a length. One that is too large for the file stays so, and cannot overflow a sum. */
static int64_t field(const MlrtFile *file, int64_t offset, int bytes) {
    return (int64_t)MIN(mlrt_file_number(file, offset, bytes), (uint64_t)INT64_MAX / 4);
}

bool mlrt_is_npz(const MlrtFile *file) {
    int64_t name_end = LOCAL_BYTES + field(file, LOCAL_NAME_LENGTH, 2);
    return mlrt_file_has(file, 0, LOCAL_MAGIC) &&
           mlrt_file_has(file, name_end - (int64_t)strlen(EXTENSION), EXTENSION);
}

/* The directory as a file of its own. */
static bool find_directory(const MlrtFile *file, MlrtFile *directory) {
    int64_t end = file->bytes - END_BYTES, first = MAX(end - MAX_COMMENT_BYTES, 0);
    while (end >= first && !mlrt_file_has(file, end, END_MAGIC))
        end--;
    if (end < first)
        return false;
    int64_t start = field(file, end + END_DIRECTORY, 4);
    int64_t bytes = field(file, end + END_DIRECTORY_BYTES, 4);
    int64_t end64 = field(file, end - LOCATOR_BYTES + LOCATOR_END64, 8);
    if (mlrt_file_has(file, end - LOCATOR_BYTES, LOCATOR_MAGIC) &&
        mlrt_file_has(file, end64, END64_MAGIC)) {
        start = field(file, end64 + END64_DIRECTORY, 8);
        bytes = field(file, end64 + END64_DIRECTORY_BYTES, 8);
    }
    if (start + bytes > end)
        return false;
    *directory = (MlrtFile){file->path, file->data + start, bytes};
    return true;
}

/* Where the Zip64 values of an entry start, among its extra fields in [at, end). */
static int64_t find_zip64(const MlrtFile *directory, int64_t at, int64_t end) {
    while (at < end && field(directory, at, 2) != ZIP64_TAG)
        at += EXTRA_HEADER_BYTES + field(directory, at + 2, 2);
    return at + EXTRA_HEADER_BYTES;
}

static int64_t wide_field(const MlrtFile *directory, int64_t offset, int64_t *zip64) {
    int64_t value = field(directory, offset, 4);
    if (value != UINT32_MAX)
        return value;
    *zip64 += 8;
    return field(directory, *zip64 - 8, 8);
}

/* Reads the entry at `*at`, and moves past it. */
static bool read_entry(MlrtArena *arena, const MlrtFile *directory, int64_t *at,
                       MlrtNpzMember *member) {
    int64_t entry = *at, name = entry + ENTRY_BYTES;
    int64_t extra = name + field(directory, entry + ENTRY_NAME_LENGTH, 2);
    int64_t comment = extra + field(directory, entry + ENTRY_EXTRA_LENGTH, 2);
    *at = comment + field(directory, entry + ENTRY_COMMENT_LENGTH, 2);
    if (!mlrt_file_has(directory, entry, ENTRY_MAGIC) || *at > directory->bytes)
        return false;
    int64_t zip64 = find_zip64(directory, extra, comment);
    member->bytes = wide_field(directory, entry + ENTRY_SIZE, &zip64);
    wide_field(directory, entry + ENTRY_PACKED_SIZE, &zip64);
    member->offset = wide_field(directory, entry + ENTRY_OFFSET, &zip64);
    member->is_compressed = field(directory, entry + ENTRY_METHOD, 2) ||
                            field(directory, entry + ENTRY_FLAGS, 2) & IS_ENCRYPTED;
    int64_t stem_end = extra - (int64_t)strlen(EXTENSION);
    bool has_extension = stem_end >= name && mlrt_file_has(directory, stem_end, EXTENSION);
    char *text = mlrt_allocate(arena, extra - name + 1, 1);
    if (text)
        member->name =
            memcpy(text, directory->data + name, (has_extension ? stem_end : extra) - name);
    return text != NULL;
}

bool mlrt_parse_npz(MlrtArena *arena, const MlrtFile *file, MlrtNpz *archive) {
    *archive = (MlrtNpz){.file = *file};
    MlrtFile directory;
    if (!find_directory(file, &directory))
        return mlrt_fail(arena->error, "%s is cut short or damaged: it has no list of its arrays",
                         file->path);
    for (int64_t at = 0; at < directory.bytes; archive->count++) {
        archive->members =
            mlrt_grow(arena, archive->members, archive->count, sizeof(MlrtNpzMember));
        if (!archive->members ||
            !read_entry(arena, &directory, &at, &archive->members[archive->count]))
            return mlrt_fail(arena->error, "%s is damaged: its list of arrays is wrong",
                             file->path);
    }
    return true;
}

const MlrtNpzMember *mlrt_find_member(const MlrtNpz *archive, const char *name) {
    for (int64_t i = archive->count - 1; i >= 0; i--)
        if (!strcmp(archive->members[i].name, name))
            return &archive->members[i];
    return NULL;
}

bool mlrt_read_member(MlrtArena *arena, const MlrtNpz *archive, const MlrtNpzMember *member,
                      MlrtArray *array) {
    const MlrtFile *file = &archive->file;
    if (member->is_compressed)
        return mlrt_fail(arena->error,
                         "%s: `%s` is compressed\nhelp: save it uncompressed, in Python: arrays = "
                         "numpy.load(%s); numpy.savez(\"converted.npz\", **arrays)",
                         file->path, member->name, mlrt_python_string(file->path).text);
    int64_t start = member->offset + LOCAL_BYTES +
                    field(file, member->offset + LOCAL_NAME_LENGTH, 2) +
                    field(file, member->offset + LOCAL_EXTRA_LENGTH, 2);
    if (!mlrt_file_has(file, member->offset, LOCAL_MAGIC) || start + member->bytes > file->bytes)
        return mlrt_fail(arena->error, "%s is damaged: `%s` is not where its list says", file->path,
                         member->name);
    MlrtFile contents = {mlrt_arena_printf(arena, "%s: `%s`", file->path, member->name),
                         file->data + start, member->bytes};
    if (!contents.path || !mlrt_parse_npy(arena, &contents, member->name, array))
        return false;
    array->path = file->path;
    return true;
}
