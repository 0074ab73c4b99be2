/* Tells the format of a file from its contents, whatever it is called, and says how to convert it.
 */
#pragma once

#include "runtime/files/input.h"

typedef enum {
    MLRT_NO_FORMAT, /* so it may be raw numbers */
    MLRT_SAFETENSORS,
    MLRT_NPY,
    MLRT_NPZ,
    MLRT_IDX,
    MLRT_PICKLE,
    MLRT_COMPRESSED,
    MLRT_LFS_POINTER,
    MLRT_FOREIGN, /* such as HDF5 or PNG */
    MLRT_JSON,
    MLRT_TEXT,
} MlrtFormatKind;

typedef struct {
    MlrtFormatKind kind;
    const char *name;     /* "a NumPy .npy file" */
    int64_t header_bytes; /* before plain numbers; 0 if the format has no such header */
} MlrtFormat;

/* Raw numbers can look like JSON or text by chance, but hardly like any other format. */
MlrtFormat mlrt_recognise(const MlrtFile *file);
/* Whether the file is text that spells out numbers, perhaps below a heading. */
bool mlrt_is_numeric_text(const MlrtFile *file);
/* Whether it has the name of a table in text, such as `a.csv`. */
bool mlrt_is_named_table(const MlrtFile *file);

/* Fails for a file that is not `expected`. The message says what it is, and what to do with it. */
bool mlrt_refuse_format(const MlrtFile *file, const char *expected, MlrtError *error);
/* After that, for text: lines of Python that convert a table to data for an input and a target. */
bool mlrt_advise_on_table(const MlrtFile *file, const char *input, const char *target,
                          MlrtError *error);

/* Fails if the name of an output promises a format that is not among `written`: ".npy .csv". */
bool mlrt_check_output_name(const char *option, const char *path, const char *written,
                            MlrtError *error);
