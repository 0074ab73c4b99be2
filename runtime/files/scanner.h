/* The pieces of JSON, and of the Python literals like it, that file headers are made of. */
#pragma once

#include <stdio.h>

#include "runtime/files/array.h"
#include "runtime/files/input.h"

typedef struct {
    const char *at, *end;
    MlrtArena *arena;
} MlrtScanner;

typedef bool (*MlrtScanValue)(MlrtScanner *scanner, const char *key, void *context);

/* Each skips white space first, and returns false or NULL if the text is not what it reads. */
bool mlrt_scan_word(MlrtScanner *scanner, const char *word);
bool mlrt_scan_count(MlrtScanner *scanner, int64_t *count);
bool mlrt_scan_number(MlrtScanner *scanner, double *number);
/* A string with JSON's escapes, in double or single quotes. */
const char *mlrt_scan_string(MlrtScanner *scanner);
/* Counts between `open` and `close`, as the shape of `tensor`. */
bool mlrt_scan_shape(MlrtScanner *scanner, const char *open, const char *close, MlrtTensor *tensor);
/* `{key: value, ...}`, where `scan_value` reads each value. */
bool mlrt_scan_object(MlrtScanner *scanner, MlrtScanValue scan_value, void *context);
/* Any value of JSON, which is not kept. */
bool mlrt_skip_value(MlrtScanner *scanner);
bool mlrt_scan_end(MlrtScanner *scanner);
/* A file that is one object. Fails with the place of a mistake. */
bool mlrt_scan_file(MlrtArena *arena, const MlrtFile *file, MlrtScanValue scan_value,
                    void *context);

void mlrt_print_json_string(FILE *out, const char *string);
/* It reads back as the same number; null if it is not finite. */
void mlrt_print_json_number(FILE *out, double number);
