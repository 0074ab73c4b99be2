/* How the runtime fails: it keeps a message and returns, since a library may not print or exit. */
#pragma once

#include <stdarg.h>
#include <stdbool.h>

#define MLRT_PRINTF_LIKE(string, first) __attribute__((format(printf, string, first)))

enum { MLRT_MOST_REMARKS = 16 };

/* A further line of a message. */
typedef struct {
    bool is_help; /* else it is a note */
    int start;    /* of its text, after any label */
} MlrtRemark;

typedef struct {
    bool failed;
    char message[4096]; /* lowercase, with no prefix; further lines start `note:` or `help:` */
    int remark_count;
    MlrtRemark remarks[MLRT_MOST_REMARKS];
} MlrtError;

/*
 * In all of these, only the format can start a new line. Control characters in the arguments are
 * escaped, so that a name from a file can neither forge a line nor drive the terminal.
 */

/* Keeps the message unless an earlier failure is there. Always returns false. */
bool mlrt_fail(MlrtError *error, const char *format, ...) MLRT_PRINTF_LIKE(2, 3);
/* These add to the message of a failure, before it and after it, and always return false. */
bool mlrt_error_prepend(MlrtError *error, const char *format, ...) MLRT_PRINTF_LIKE(2, 3);
bool mlrt_error_append(MlrtError *error, const char *format, ...) MLRT_PRINTF_LIKE(2, 3);
bool mlrt_error_vappend(MlrtError *error, const char *format, va_list arguments)
    MLRT_PRINTF_LIKE(2, 0);

/* A path or a name, as a part of a line to paste. */
typedef struct {
    char text[2048];
} MlrtQuoted;

MlrtQuoted mlrt_shell_word(const char *text); /* bare, if it needs no quotes */
MlrtQuoted mlrt_python_string(const char *text);
/* For text that is printed outside a message, with its control characters escaped likewise. */
MlrtQuoted mlrt_printable(const char *text);
