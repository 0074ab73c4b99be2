#include "ir/text.h"

#include <ctype.h>
#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void reserve(Text *text, size_t more) {
    if (text->length + more < text->capacity)
        return;
    text->capacity = MAX(text->length + more + 1, MAX(2 * text->capacity, 64));
    char *data = arena_alloc(text->arena, text->capacity);
    if (text->length)
        memcpy(data, text->data, text->length);
    text->data = data;
}

void text_append_bytes(Text *text, const void *bytes, size_t length) {
    reserve(text, length);
    if (length)
        memcpy(text->data + text->length, bytes, length);
    text->length += length;
    text->data[text->length] = '\0';
}

void text_append(Text *text, const char *string) {
    text_append_bytes(text, string, strlen(string));
}

int text_append_file(Text *text, const char *path, size_t most_bytes) {
    FILE *file = fopen(path, "rb");
    if (!file)
        return errno;
    char chunk[1 << 16];
    while (text->length <= most_bytes && !feof(file) && !ferror(file))
        text_append_bytes(text, chunk, fread(chunk, 1, sizeof chunk, file));
    int error = ferror(file) ? errno : 0;
    fclose(file);
    return error;
}

void text_printf(Text *text, const char *format, ...) {
    va_list arguments, again;
    va_start(arguments, format);
    va_copy(again, arguments);
    size_t length = (size_t)vsnprintf(NULL, 0, format, again);
    va_end(again);
    reserve(text, length);
    vsnprintf(text->data + text->length, length + 1, format, arguments);
    va_end(arguments);
    text->length += length;
}

void text_quote(Text *text, const char *string) {
    text_append(text, "\"");
    for (const char *c = string; *c; c++) {
        if (*c == '"' || *c == '\\')
            text_printf(text, "\\%c", *c);
        else if ((unsigned char)*c < ' ')
            text_printf(text, "\\u%04x", *c);
        else
            text_append_bytes(text, c, 1);
    }
    text_append(text, "\"");
}

static void append_shortest(Text *text, double number, bool is_single) {
    if (isnan(number)) {
        text_append(text, "nan");
        return;
    }
    char digits[40];
    for (int precision = is_single ? 6 : 15; precision <= 17; precision++) {
        snprintf(digits, sizeof digits, "%.*g", precision, number);
        double read = strtod(digits, NULL);
        if (is_single ? (float)read == (float)number : read == number)
            break;
    }
    text_append(text, digits);
    if (!strpbrk(digits, ".ei"))
        text_append(text, ".0");
}

void text_append_double(Text *text, double number) {
    append_shortest(text, number, false);
}

void text_append_float(Text *text, float number) {
    append_shortest(text, number, true);
}

const char *text_string(const Text *text) {
    return text->data ? text->data : "";
}

enum { LONGEST_WORD = 96 };

/* Insertions, deletions, changes and swaps of neighbours. Letter case is free. */
static int edit_distance(const char *a, int a_length, const char *b, int b_length) {
    int rows[3][LONGEST_WORD + 1];
    for (int j = 0; j <= b_length; j++)
        rows[0][j] = j;
    for (int i = 1; i <= a_length; i++) {
        int *row = rows[i % 3];
        const int *above = rows[(i + 2) % 3], *two_above = rows[(i + 1) % 3];
        row[0] = i;
        for (int j = 1; j <= b_length; j++) {
            bool same = tolower((unsigned char)a[i - 1]) == tolower((unsigned char)b[j - 1]);
            row[j] = MIN(MIN(above[j], row[j - 1]) + 1, above[j - 1] + !same);
            if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1])
                row[j] = MIN(row[j], two_above[j - 2] + 1);
        }
    }
    return rows[a_length % 3][b_length];
}

void near_miss_offer(NearMiss *search, const char *candidate) {
    size_t length = strlen(search->word), candidate_length = strlen(candidate);
    if (length > LONGEST_WORD || candidate_length > LONGEST_WORD)
        return;
    int allowed = length < 2 ? 0 : length < 5 ? 1 : length < 12 ? 2 : 3;
    if (abs((int)length - (int)candidate_length) > allowed)
        return;
    int distance = edit_distance(search->word, (int)length, candidate, (int)candidate_length);
    if (distance <= allowed && (!search->best || distance < search->distance)) {
        search->best = candidate;
        search->distance = distance;
    }
}

int control_length(const char *text) {
    const unsigned char *c = (const unsigned char *)text;
    return c[0] == 0xc2 && c[1] >= 0x80 && c[1] < 0xa0 ? 2 : *c < ' ' || *c == 0x7f;
}

const char *escape_controls(Arena *arena, const char *text) {
    Text out = {.arena = arena};
    for (; *text; text++) {
        if (control_length(text) == 2)
            text_printf(&out, "\\u%04x", (unsigned char)*++text);
        else if (*text == '\n')
            text_append(&out, "\\n");
        else
            text_printf(&out, control_length(text) ? "\\x%02x" : "%c", *text);
    }
    return text_string(&out);
}
