#include "runtime/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

bool mlrt_fail(MlrtError *error, const char *format, ...) {
    if (error->failed)
        return false;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error->message, sizeof error->message, format, arguments);
    va_end(arguments);
    error->failed = true;
    return false;
}

bool mlrt_error_prepend(MlrtError *error, const char *format, ...) {
    MlrtError old = *error;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error->message, sizeof error->message, format, arguments);
    va_end(arguments);
    return mlrt_error_append(error, "%s", old.message);
}

bool mlrt_error_append(MlrtError *error, const char *format, ...) {
    size_t length = strlen(error->message);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error->message + length, sizeof error->message - length, format, arguments);
    va_end(arguments);
    return false;
}
