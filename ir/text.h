/* A growing string in an arena, and the small string jobs that every stage shares. */
#pragma once

#include "ir/arena.h"

/* Start one as `Text text = {.arena = arena};`. */
typedef struct {
    Arena *arena;
    char *data;
    size_t length, capacity;
} Text;

void text_append(Text *text, const char *string);
void text_append_bytes(Text *text, const void *bytes, size_t length);
/* Stops once the text is longer than `most_bytes`. Gives 0, or the error's number. */
int text_append_file(Text *text, const char *path, size_t most_bytes);
void text_printf(Text *text, const char *format, ...) PRINTF_LIKE(2, 3);
/* `string` in double quotes, escaped as JSON has it. */
void text_quote(Text *text, const char *string);
/* The shortest decimal that reads back as `number`, always with a `.`, an `e`, `inf` or `nan`. */
void text_append_double(Text *text, double number);
void text_append_float(Text *text, float number);
/* NUL-terminated, and never NULL. */
const char *text_string(const Text *text);

/* The bytes of the control character at `text`, in UTF-8; 0 for any other character. */
int control_length(const char *text);
/* For a message: a name or a path in it must neither start a line, nor drive the terminal. */
const char *escape_controls(Arena *arena, const char *text);

/* Finds the candidate that a mistyped word most likely meant. Start it as `{.word = word}`. */
typedef struct {
    const char *word;
    const char *best; /* NULL while nothing is near */
    int distance;
} NearMiss;

void near_miss_offer(NearMiss *search, const char *candidate);
