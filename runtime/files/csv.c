#include "runtime/files/csv.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#define LINE_END "\r\n"

static void print_name(FILE *out, const MlrtTensor *tensor, int64_t column) {
    const char *quote = tensor->name[strcspn(tensor->name, ",\"\r\n")] ? "\"" : "";
    fputs(quote, out);
    for (const char *at = tensor->name; *at; at++)
        fprintf(out, *at == '"' ? "\"%c" : "%c", *at);
    if (tensor->rank > 1)
        fprintf(out, "_%" PRId64, column);
    fputs(quote, out);
}

void mlrt_print_csv_header(FILE *out, const MlrtTensor *tensors, int64_t count) {
    const char *comma = "";
    for (const MlrtTensor *tensor = tensors; tensor < tensors + count; tensor++)
        for (int64_t column = 0; column < mlrt_row_elements(tensor); column++, comma = ",") {
            fputs(comma, out);
            print_name(out, tensor, column);
        }
    fputs(LINE_END, out);
}

bool mlrt_share_csv_column(const MlrtTensor *single, const MlrtTensor *wide) {
    size_t length = strlen(wide->name);
    if (single->rank > 1 || wide->rank <= 1 || strncmp(single->name, wide->name, length) != 0 ||
        single->name[length] != '_')
        return false;
    const char *digits = single->name + length + 1;
    int64_t column = strtoll(digits, NULL, 10);
    return column >= 0 && column < mlrt_row_elements(wide) &&
           !strcmp(digits, mlrt_phrase("%" PRId64, column).text);
}

/* With few digits if they give the same number, so that 0.1 is not 0.100000001. */
static void print_float(FILE *out, const char *sign, double value, bool is_single) {
    value = isnan(value) ? NAN : value;
    MlrtPhrase digits = mlrt_phrase("%.*g", is_single ? FLT_DIG : DBL_DIG, value);
    double read = strtod(digits.text, NULL);
    if ((is_single ? (float)read : read) != value)
        digits = mlrt_phrase("%.*g", is_single ? FLT_DECIMAL_DIG : DBL_DECIMAL_DIG, value);
    fputs(*digits.text == '-' ? "" : sign, out);
    fputs(digits.text, out);
}

static void print_number(FILE *out, MlrtDType dtype, const void *data, int64_t at) {
    switch (dtype) {
    case MLRT_BOOL:
    case MLRT_U8: fprintf(out, "%d", ((const uint8_t *)data)[at]); break;
    case MLRT_I32: fprintf(out, "%" PRId32, ((const int32_t *)data)[at]); break;
    case MLRT_I64: fprintf(out, "%" PRId64, ((const int64_t *)data)[at]); break;
    case MLRT_F32: print_float(out, "", ((const float *)data)[at], true); break;
    case MLRT_F64: print_float(out, "", ((const double *)data)[at], false); break;
    case MLRT_C64: /* as Python reads it: 1+2j */
        print_float(out, "", ((const float *)data)[2 * at], true);
        print_float(out, "+", ((const float *)data)[2 * at + 1], true);
        fputc('j', out);
        break;
    }
}

void mlrt_print_csv_row(FILE *out, const MlrtTensor *tensors, int64_t count, char *const *data,
                        int64_t row) {
    const char *comma = "";
    for (int64_t i = 0; i < count; i++) {
        int64_t columns = mlrt_row_elements(&tensors[i]);
        for (int64_t column = 0; column < columns; column++, comma = ",") {
            fputs(comma, out);
            print_number(out, (MlrtDType)tensors[i].dtype, data[i], row * columns + column);
        }
    }
    fputs(LINE_END, out);
}
