/* `--debug`: finding the operation that first made a result not finite. */
#pragma once

#include "runtime/engine.h"

/* After the call of an entry point that has gauges: fails, with the cause, if a result is bad. */
bool mlrt_check_gauges(MlrtEngine *engine, const MlrtGauges *gauges);
/* Adds a help to the failure, unless the model has gauges. Always false. */
bool mlrt_suggest_debugging(MlrtEngine *engine);
