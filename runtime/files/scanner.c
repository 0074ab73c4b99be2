#include "runtime/files/scanner.h"

#include <ctype.h>
#include <float.h>
#include <locale.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_DEPTH = 128 };

#define NOT_A_CHARACTER UINT32_MAX

static void skip_space(MlrtScanner *scanner) {
    while (scanner->at < scanner->end && *scanner->at && strchr(" \t\r\n", *scanner->at))
        scanner->at++;
}

bool mlrt_scan_word(MlrtScanner *scanner, const char *word) {
    skip_space(scanner);
    size_t length = strlen(word);
    if ((size_t)(scanner->end - scanner->at) < length || memcmp(scanner->at, word, length) != 0)
        return false;
    scanner->at += length;
    return true;
}

bool mlrt_scan_end(MlrtScanner *scanner) {
    skip_space(scanner);
    return scanner->at == scanner->end;
}

bool mlrt_scan_count(MlrtScanner *scanner, int64_t *count) {
    skip_space(scanner);
    const char *start = scanner->at;
    for (*count = 0; scanner->at < scanner->end && isdigit((unsigned char)*scanner->at);
         scanner->at++)
        if (__builtin_mul_overflow(*count, 10, count) ||
            __builtin_add_overflow(*count, *scanner->at - '0', count))
            return false;
    return scanner->at > start;
}

/* The code unit of `\uXXXX` at `at`, or NOT_A_CHARACTER. */
static uint32_t code_unit(const char *at, const char *end) {
    if (end - at < 6 || at[0] != '\\' || at[1] != 'u')
        return NOT_A_CHARACTER;
    uint32_t unit = 0;
    for (int i = 2; i < 6; i++) {
        if (!isxdigit((unsigned char)at[i]))
            return NOT_A_CHARACTER;
        unit = unit * 16 + (at[i] <= '9' ? at[i] - '0' : (at[i] | 0x20) - 'a' + 10);
    }
    return unit;
}

/* U+0000 takes two bytes, as in Java's modified UTF-8, so that it does not end the string. */
static char *put_utf8(char *out, uint32_t code) {
    static const unsigned char leads[] = {0x00, 0xc0, 0xe0, 0xf0};
    int more = (code == 0 || code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
    *out++ = (char)(leads[more] | code >> 6 * more);
    while (more-- > 0)
        *out++ = (char)(0x80 | (code >> 6 * more & 0x3f));
    return out;
}

/* Reads the escape at `*at`, and returns its character, or NOT_A_CHARACTER. */
static uint32_t unescape(const char **at, const char *end) {
    static const char letters[] = "\"'\\/bfnrt", meanings[] = "\"'\\/\b\f\n\r\t";
    const char *letter = (*at)[1] ? strchr(letters, (*at)[1]) : NULL;
    if (letter) {
        *at += 2;
        return (unsigned char)meanings[letter - letters];
    }
    uint32_t code = code_unit(*at, end);
    if (code == NOT_A_CHARACTER)
        return code;
    *at += 6;
    uint32_t low = code_unit(*at, end);
    if (code >> 10 != 0xd800 >> 10 || low >> 10 != 0xdc00 >> 10)
        return code;
    *at += 6;
    return 0x10000 + ((code & 0x3ff) << 10 | (low & 0x3ff));
}

const char *mlrt_scan_string(MlrtScanner *scanner) {
    if (!mlrt_scan_word(scanner, "\"") && !mlrt_scan_word(scanner, "'"))
        return NULL;
    const char *at = scanner->at, *end = at;
    while (end < scanner->end && *end && *end != at[-1])
        end += *end == '\\' && end + 1 < scanner->end ? 2 : 1;
    if (end == scanner->end || !*end)
        return NULL;
    char *string = mlrt_allocate(scanner->arena, end - at + 1, 1);
    if (!string)
        return NULL;
    for (char *out = string; at < end;) {
        if (*at != '\\') {
            *out++ = *at++;
            continue;
        }
        uint32_t code = unescape(&at, end);
        if (code == NOT_A_CHARACTER)
            return NULL;
        out = put_utf8(out, code);
    }
    scanner->at = end + 1;
    return string;
}

bool mlrt_scan_shape(MlrtScanner *scanner, const char *open, const char *close,
                     MlrtTensor *tensor) {
    int64_t sizes[MLRT_MAX_FILE_RANK], rank = 0;
    if (!mlrt_scan_word(scanner, open))
        return false;
    for (bool has_comma = true; !mlrt_scan_word(scanner, close); rank++) {
        if (!has_comma || rank == MLRT_MAX_FILE_RANK || !mlrt_scan_count(scanner, &sizes[rank]))
            return false;
        mlrt_scan_word(scanner, "L"); /* Python 2 wrote it after a long integer */
        has_comma = mlrt_scan_word(scanner, ",");
    }
    int64_t *shape = mlrt_allocate(scanner->arena, rank, sizeof *shape);
    if (!shape)
        return false;
    tensor->rank = rank;
    tensor->shape = memcpy(shape, sizes, rank * sizeof *shape);
    return true;
}

bool mlrt_scan_object(MlrtScanner *scanner, MlrtScanValue scan_value, void *context) {
    if (!mlrt_scan_word(scanner, "{"))
        return false;
    for (bool has_comma = true; !mlrt_scan_word(scanner, "}");) {
        const char *key = has_comma ? mlrt_scan_string(scanner) : NULL;
        if (!key || !mlrt_scan_word(scanner, ":") || !scan_value(scanner, key, context))
            return false;
        has_comma = mlrt_scan_word(scanner, ",");
    }
    return true;
}

static bool skip_scalar(MlrtScanner *scanner) {
    skip_space(scanner);
    const char *start = scanner->at;
    while (scanner->at < scanner->end && *scanner->at &&
           (isalnum((unsigned char)*scanner->at) || strchr("+-.", *scanner->at)))
        scanner->at++;
    return scanner->at > start || mlrt_scan_string(scanner);
}

bool mlrt_scan_number(MlrtScanner *scanner, double *number) {
    skip_space(scanner);
    const char *start = scanner->at;
    if (!skip_scalar(scanner))
        return false;
    MlrtPhrase digits = mlrt_phrase("%.*s", (int)MIN(scanner->at - start, 64), start);
    /* A library's caller may have set a locale with a decimal comma. */
    locale_t plain = newlocale(LC_ALL_MASK, "C", NULL);
    char *end;
    *number = strtod_l(digits.text, &end, plain);
    freelocale(plain);
    return end - digits.text == scanner->at - start;
}

bool mlrt_scan_file(MlrtArena *arena, const MlrtFile *file, MlrtScanValue scan_value,
                    void *context) {
    MlrtScanner scanner = {file->data, file->data + file->bytes, arena};
    if (mlrt_file_has(file, 0, "\xff\xfe") || mlrt_file_has(file, 0, "\xfe\xff"))
        return mlrt_fail(arena->error, "%s is UTF-16, and must be UTF-8", file->path);
    if (file->bytes == 0)
        return mlrt_fail(arena->error, "%s is empty", file->path);
    mlrt_scan_word(&scanner, "\xef\xbb\xbf");
    if (mlrt_scan_object(&scanner, scan_value, context) && mlrt_scan_end(&scanner))
        return true;
    ptrdiff_t line = 1, column = 1;
    for (const char *at = file->data; at < scanner.at; at++) {
        line += *at == '\n';
        column = *at == '\n' ? 1 : column + 1;
    }
    return mlrt_fail(arena->error, "%s is not valid JSON at line %td, column %td", file->path, line,
                     column);
}

static bool skip_nested(MlrtScanner *scanner, const char *key, void *context) {
    (void)key;
    int depth = *(int *)context + 1;
    skip_space(scanner);
    if (depth > MAX_DEPTH || scanner->at == scanner->end)
        return false;
    if (*scanner->at == '{')
        return mlrt_scan_object(scanner, skip_nested, &depth);
    if (!mlrt_scan_word(scanner, "["))
        return skip_scalar(scanner);
    for (bool has_comma = true; !mlrt_scan_word(scanner, "]");
         has_comma = mlrt_scan_word(scanner, ","))
        if (!has_comma || !skip_nested(scanner, NULL, &depth))
            return false;
    return true;
}

bool mlrt_skip_value(MlrtScanner *scanner) {
    return skip_nested(scanner, NULL, &(int){0});
}

void mlrt_print_json_string(FILE *out, const char *string) {
    fputc('"', out);
    for (; *string; string++) {
        if (*string == '"' || *string == '\\')
            fprintf(out, "\\%c", *string);
        else if ((unsigned char)*string < ' ')
            fprintf(out, "\\u%04x", *string);
        else
            fputc(*string, out);
    }
    fputc('"', out);
}

void mlrt_print_json_number(FILE *out, double number) {
    if (!isfinite(number)) {
        fputs("null", out);
        return;
    }
    MlrtPhrase digits = mlrt_phrase("%.*g", DBL_DIG, number);
    if (strtod(digits.text, NULL) != number)
        digits = mlrt_phrase("%.*g", DBL_DECIMAL_DIG, number);
    fprintf(out, "%s%s", digits.text, strpbrk(digits.text, ".e") ? "" : ".0");
}
