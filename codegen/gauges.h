#pragma once

#include "codegen/record.h"

/* An MlrtGauges; NULL for NULL. */
LLVMValueRef describe_gauges(Module *m, const struct Gauges *gauges);
