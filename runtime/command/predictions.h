/* The file of `infer --out`, in the format that its name gives: safetensors, .npy or CSV. */
#pragma once

#include "runtime/files/output.h"
#include "runtime/files/safetensors.h"

#define MLRT_PREDICTION_FORMATS ".safetensors .npy .csv"
#define MLRT_KEEP_OUTPUTS_HELP "\nhelp: write .safetensors, or build the model with --keep-outputs"

typedef struct {
    const char *path; /* "-" for the standard output */
    MlrtArena *arena;
    const MlrtTensor *outputs; /* with the rows of all batches */
    int64_t count;
    bool are_growing; /* those shapes are of the batches so far, since they depend on the data */
    bool is_csv;
    MlrtFile header;
    int64_t *offsets; /* where the next rows of each output go; for CSV, the next line */
    MlrtOutputFile file;
    bool has_csv_header;
    MlrtOutputFile *parts; /* where growing outputs wait for the header, each in a temporary file */
    int64_t part_count;
} MlrtPredictions;

/* Checks that the format can hold the outputs, and that the file can be written. */
bool mlrt_plan_predictions(MlrtPredictions *predictions, MlrtArena *arena, const char *path,
                           const MlrtTensor *outputs, int64_t count, bool are_growing);
/* Whatever it returns, `mlrt_close_predictions` must follow. */
bool mlrt_open_predictions(MlrtPredictions *predictions);
/* Adds `rows[i]` rows of each output, from `data[i]`. In CSV, all have the same number. */
bool mlrt_add_predictions(MlrtPredictions *predictions, char *const *data, const int64_t *rows);
/* Puts the file in its place if it is whole, and otherwise drops it and returns false. */
bool mlrt_close_predictions(MlrtPredictions *predictions, bool is_whole);
