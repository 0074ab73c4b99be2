/* Writing tensors side by side as CSV (RFC 4180), with a line for each row. */
#pragma once

#include <stdio.h>

#include "runtime/tensor.h"

/* The columns of a tensor are NAME, or NAME_0, NAME_1 and so on if its rows have axes. */
void mlrt_print_csv_header(FILE *out, const MlrtTensor *tensors, int64_t count);
/* Whether the one column of `single` has the name of a column of `wide`, as `a_0` beside `a`. */
bool mlrt_share_csv_column(const MlrtTensor *single, const MlrtTensor *wide);
/* `data` has the rows of each tensor, in a type of MlrtDType. Each number reads back exactly. */
void mlrt_print_csv_row(FILE *out, const MlrtTensor *tensors, int64_t count, char *const *data,
                        int64_t row);
