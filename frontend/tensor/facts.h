/* What the passes will find out about a value, as far as tracing must know it already. */
#pragma once

#include "frontend/tracer.h"

typedef struct Facts {
    bool is_tracked; /* a gradient flows through it to a trainable parameter */
    Device device;   /* that it is bound to; DEVICE_NONE if it is free, DEVICE_END if to several */
} Facts;

/* Of a value of the function that is being built. */
Facts value_facts(Tracer *t, const Value *value);
