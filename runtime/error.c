#include "runtime/error.h"

#include <stdarg.h>
#include <stdio.h>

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
