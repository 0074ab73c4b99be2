#include "runtime/files/formats.h"

#include <ctype.h>
#include <string.h>

#include "runtime/files/idx.h"
#include "runtime/files/npy.h"
#include "runtime/files/npz.h"
#include "runtime/files/safetensors.h"

/* How much of a file is looked at. */
enum { SAMPLE_BYTES = 1024 };

/* Each has four bytes or more, which raw numbers are unlikely to match. */
static const struct {
    int64_t offset;
    const char *magic;
    MlrtFormatKind kind;
    const char *name;
} signatures[] = {
    {0, "PK\3\4", MLRT_COMPRESSED, "a zip archive"},
    {0, "\xfd\x37zXZ", MLRT_COMPRESSED, "compressed with xz"},
    {4, "1AY&SY", MLRT_COMPRESSED, "compressed with bzip2"},
    {0, "\x28\xb5\x2f\xfd", MLRT_COMPRESSED, "compressed with zstd"},
    {0, "7z\xbc\xaf\x27\x1c", MLRT_COMPRESSED, "a 7z archive"},
    {0, "\x80\x02\x8a\x0a\x6c\xfc", MLRT_PICKLE, "a PyTorch pickle"},
    {0, "version https://git-lfs", MLRT_LFS_POINTER, "a Git LFS pointer"},
    {0, "\x89HDF\r\n", MLRT_FOREIGN, "an HDF5 file"},
    {0, "PAR1\x15", MLRT_FOREIGN, "a Parquet file"},
    {0, "ARROW1", MLRT_FOREIGN, "an Arrow file"},
    {0, "GGUF\3", MLRT_FOREIGN, "a GGUF file"},
    {0, "MATLAB 5.0", MLRT_FOREIGN, "a MATLAB file"},
    {0, "SQLite format 3", MLRT_FOREIGN, "an SQLite database"},
    {0, "\x89PNG\r\n", MLRT_FOREIGN, "a PNG image"},
};

static const char *find_in_sample(const MlrtFile *file, const char *text) {
    return memmem(file->data, MIN(file->bytes, SAMPLE_BYTES), text, strlen(text));
}

/* The start of a text file, in which all but ASCII is `?`. */
typedef struct {
    char text[SAMPLE_BYTES + 1];
} Sample;

/* Empty unless the file is text, in UTF-16 with its mark or in an encoding like ASCII. */
static Sample text_sample(const MlrtFile *file) {
    bool is_big_endian = mlrt_file_has(file, 0, "\xfe\xff");
    int width = is_big_endian || mlrt_file_has(file, 0, "\xff\xfe") ? 2 : 1;
    int64_t at = width == 2 ? 2 : mlrt_file_has(file, 0, "\xef\xbb\xbf") ? 3 : 0;
    Sample sample = {""};
    for (int i = 0; i < SAMPLE_BYTES && at + width <= file->bytes; i++, at += width) {
        unsigned unit = (unsigned)mlrt_file_number(file, at, width);
        unit = is_big_endian ? __builtin_bswap16((uint16_t)unit) : unit;
        if (unit < ' ' && !isspace((int)unit) && unit != '\x1a')
            return (Sample){""};
        sample.text[i] = (char)(unit < 0x80 ? unit : '?');
    }
    return sample;
}

static int count_of(const char *characters, const char *text, size_t length) {
    int count = 0;
    for (size_t i = 0; i < length; i++)
        count += strchr(characters, text[i]) != NULL;
    return count;
}

bool mlrt_is_numeric_text(const MlrtFile *file) {
    Sample sample = text_sample(file);
    /* Of several lines, the first may be a heading. */
    const char *text = sample.text + strcspn(sample.text, "\r\n");
    if (!text[strspn(text, "\r\n")])
        text = sample.text;
    size_t length = strlen(text);
    int digits = count_of("0123456789", text, length), gaps = count_of(",; \t\r\n", text, length);
    return digits && gaps && 2 * (size_t)(digits + gaps + count_of(".-", text, length)) > length;
}

bool mlrt_is_named_table(const MlrtFile *file) {
    return mlrt_has_extension(file->path, ".csv .tsv .txt .json .jsonl");
}

/* Its magic is short, so the header must also give the file's exact size. */
static bool is_whole_idx(const MlrtFile *file) {
    MlrtError error = {0};
    MlrtArena arena = {.error = &error};
    bool is_whole = mlrt_parse_idx(&arena, file, "", &(MlrtArray){0});
    mlrt_arena_free(&arena);
    return is_whole;
}

static MlrtFormat with_header(const MlrtFile *file) {
    int64_t bytes = mlrt_safetensors_header_bytes(file);
    if (bytes && (mlrt_file_has(file, 8, "{\"") || mlrt_file_has(file, 8, "{}")))
        return (MlrtFormat){MLRT_SAFETENSORS, "a safetensors file", bytes};
    if (mlrt_npy_header_bytes(file))
        return (MlrtFormat){MLRT_NPY, "a NumPy .npy file", mlrt_npy_header_bytes(file)};
    if (is_whole_idx(file))
        return (MlrtFormat){MLRT_IDX, "an IDX file", mlrt_idx_header_bytes(file)};
    const char *samples = find_in_sample(file, "data");
    if (mlrt_file_has(file, 0, "RIFF") && mlrt_file_has(file, 8, "WAVE"))
        return (MlrtFormat){MLRT_FOREIGN, "a WAV file", samples ? samples + 8 - file->data : 1};
    return (MlrtFormat){0};
}

static MlrtFormat by_signature(const MlrtFile *file) {
    bool is_zip = mlrt_file_has(file, 0, "PK\3\4");
    uint64_t protocol = mlrt_file_has(file, 0, "\x80") ? mlrt_file_number(file, 1, 1) : 0;
    if (mlrt_is_npz(file))
        return (MlrtFormat){MLRT_NPZ, "a NumPy .npz archive", 0};
    if (is_zip && (find_in_sample(file, ".pkl") || find_in_sample(file, "/.format_version")))
        return (MlrtFormat){MLRT_PICKLE, "a PyTorch pickle", 0};
    if (is_zip && find_in_sample(file, ".xml"))
        return (MlrtFormat){MLRT_FOREIGN, "a spreadsheet or a document", 0};
    for (int i = 0; i < MLRT_COUNT_OF(signatures); i++)
        if (mlrt_file_has(file, signatures[i].offset, signatures[i].magic))
            return (MlrtFormat){signatures[i].kind, signatures[i].name, 0};
    /* These begin with fewer bytes of their own, so a second place must fit too. */
    if (mlrt_file_has(file, 0, "\x1f\x8b\x08") && mlrt_file_number(file, 3, 1) < 0x20)
        return (MlrtFormat){MLRT_COMPRESSED, "compressed with gzip", 0};
    if (mlrt_file_has(file, 257, "ustar") && !*text_sample(file).text)
        return (MlrtFormat){MLRT_COMPRESSED, "a tar archive", 0};
    if (mlrt_file_has(file, 0, "\xff\xd8\xff") && mlrt_file_has(file, file->bytes - 2, "\xff\xd9"))
        return (MlrtFormat){MLRT_FOREIGN, "a JPEG image", 0};
    if (protocol >= 2 && protocol <= 5 && mlrt_file_has(file, file->bytes - 1, "."))
        return (MlrtFormat){MLRT_FOREIGN, "a Python pickle", 0};
    return (MlrtFormat){0};
}

MlrtFormat mlrt_recognise(const MlrtFile *file) {
    MlrtFormat format = with_header(file);
    if (!format.kind)
        format = by_signature(file);
    if (format.kind)
        return format;
    Sample sample = text_sample(file);
    if (sample.text[strspn(sample.text, " \t\r\n")] == '{')
        return (MlrtFormat){MLRT_JSON, "JSON text", 0};
    return *sample.text ? (MlrtFormat){MLRT_TEXT, "text, such as CSV", 0} : format;
}

static bool advise(MlrtFormatKind kind, const char *path, MlrtError *error) {
    switch (kind) {
    case MLRT_SAFETENSORS:
        return mlrt_error_append(error, "\nhelp: give it without a name or a type: --data %s",
                                 mlrt_shell_word(path).text);
    case MLRT_NPY:
    case MLRT_IDX:
        return mlrt_error_append(error,
                                 "\nhelp: as data, give it a name and no type: --data NAME=%s",
                                 mlrt_shell_word(path).text);
    case MLRT_NPZ:
        return mlrt_error_append(
            error,
            "\nhelp: as data, give it without a name or a type. As weights, convert it in Python: "
            "safetensors.numpy.save_file({k: v.copy() for k, v in numpy.load(%s).items()}, "
            "\"converted.safetensors\")",
            mlrt_python_string(path).text);
    case MLRT_PICKLE:
        return mlrt_error_append(
            error,
            "\nhelp: convert it in Python: safetensors.torch.save_file({k: v.contiguous().clone() "
            "for k, v in torch.load(%s, map_location=\"cpu\").items()}, \"converted.safetensors\")",
            mlrt_python_string(path).text);
    case MLRT_COMPRESSED: return mlrt_error_append(error, "\nhelp: unpack it first");
    case MLRT_LFS_POINTER: return mlrt_error_append(error, "\nhelp: fetch it with `git lfs pull`");
    case MLRT_FOREIGN:
        return mlrt_error_append(error, "\nhelp: read it in Python, and save its arrays with "
                                        "safetensors, or as data with numpy.savez");
    default: return false;
    }
}

bool mlrt_refuse_format(const MlrtFile *file, const char *expected, MlrtError *error) {
    if (file->bytes == 0)
        return mlrt_fail(error, "%s is empty", file->path);
    MlrtFormat format = mlrt_recognise(file);
    if (!format.kind)
        return mlrt_fail(error, "%s is not %s", file->path, expected);
    mlrt_fail(error, "%s is %s, not %s", file->path, format.name, expected);
    return advise(format.kind, file->path, error);
}

/* As a string of Python: the commonest of the marks that a number cannot hold, or else a comma. */
static const char *likely_delimiter(const Sample *sample) {
    size_t length = strlen(sample->text);
    int lines = MAX(count_of("\n", sample->text, length), count_of("\r", sample->text, length));
    int semicolons = count_of(";", sample->text, length),
        tabs = count_of("\t", sample->text, length);
    if (2 * MAX(semicolons, tabs) <= lines)
        return "\",\"";
    return semicolons > tabs ? "\";\"" : "\"\\t\"";
}

bool mlrt_advise_on_table(const MlrtFile *file, const char *input, const char *target,
                          MlrtError *error) {
    Sample sample = text_sample(file);
    const char *delimiter = likely_delimiter(&sample);
    bool is_utf16 = mlrt_file_has(file, 0, "\xff\xfe") || mlrt_file_has(file, 0, "\xfe\xff");
    return mlrt_error_append(
        error,
        "\nhelp: give --data converted.npz, after these lines in Python: \n"
        "import csv, numpy\n"
        "skip, column = %d, -1  # the lines above the header; the column with the classes, as "
        "text\n"
        "classes = []  # for a second file, the list that the first printed, so that they agree\n"
        "with open(%s, encoding=\"%s\", newline=\"\") as file: "
        "lines = list(csv.reader(file, delimiter=%s, skipinitialspace=True))\n"
        "table = numpy.char.strip([line for line in lines[skip:] if \"\".join(line).strip()])\n"
        "header, rows = numpy.split(table[:, (table != \"\").any(0)], [1])\n"
        "classes = classes or sorted(set(rows[:, column].tolist()))\n"
        "indices = list(map(classes.index, rows[:, column]))\n"
        "print(len(rows), \"rows of\", *header, \"whose classes are\", classes)\n"
        "numbers = numpy.delete(rows, column, 1)\n"
        "numpy.savez(\"converted.npz\", **{%s: %s.astype(\"float32\"), %s: indices})",
        !strncmp(sample.text, "sep=", strlen("sep=")), mlrt_python_string(file->path).text,
        is_utf16 ? "utf-16" : "utf-8-sig", delimiter, mlrt_python_string(input).text,
        delimiter[1] == ';' ? "numpy.char.replace(numbers, \",\", \".\")" : "numbers",
        mlrt_python_string(target).text);
}

bool mlrt_check_output_name(const char *option, const char *path, const char *written,
                            MlrtError *error) {
    static const char formats[] = ".csv .gguf .h5 .json .jsonl .npy .npz .onnx .parquet .pkl .pt "
                                  ".pth .tsv .xls .xlsx";
    return !mlrt_has_extension(path, formats) || mlrt_has_extension(path, written) ||
           mlrt_fail(error, "%s does not write %s files\nnote: it writes %s", option,
                     strrchr(path, '.'), written);
}
