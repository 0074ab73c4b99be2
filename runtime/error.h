/* How the runtime fails: it keeps a message and returns, since a library may not print or exit. */
#pragma once

#include <stdbool.h>

#define MLRT_PRINTF_LIKE(string, first) __attribute__((format(printf, string, first)))

typedef struct {
    bool failed;
    char message[2048]; /* lowercase, with no prefix; further lines start `note:` or `help:` */
} MlrtError;

/* Keeps the message unless an earlier failure is there. Always returns false. */
bool mlrt_fail(MlrtError *error, const char *format, ...) MLRT_PRINTF_LIKE(2, 3);
/* These add to the message of a failure, before it and after it, and always return false. */
bool mlrt_error_prepend(MlrtError *error, const char *format, ...) MLRT_PRINTF_LIKE(2, 3);
bool mlrt_error_append(MlrtError *error, const char *format, ...) MLRT_PRINTF_LIKE(2, 3);
