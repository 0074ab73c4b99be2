/* What `--debug` knows of an entry point's floats. runtime/abi.h explains each part. */
#pragma once

#include "ir/graph.h"

/* The least and the greatest element that is a number; then NaN if there is one. */
enum { RANGE_NUMBERS = 3 };

typedef enum { GAUGE_OPERATION, GAUGE_GIVEN, GAUGE_CONSTANT } GaugeKind;
typedef enum { ABSORBS_NOTHING, ABSORBS_NEGATIVE_INFINITY, ABSORBS_DIVISOR } Absorbs;
typedef enum { TOLERATES_NOTHING, TOLERATES_GIVEN_INFINITY, TOLERATES_ALL_GIVEN } Tolerance;

typedef struct {
    const Origin *origin;
    const char *name;
    Type type;
    GaugeKind kind;
    Absorbs absorbs;
    VEC(int) operands;
    const double *constant; /* all of its elements; or NULL */
    Device device;          /* DEVICE_NONE if it is not measured */
    int place;              /* of its range among that device's numbers */
} Gauge;

typedef struct {
    const char *name;
    int gauge;
    Tolerance tolerance;
} GaugedResult;

typedef struct Gauges {
    VEC(Gauge) all;
    VEC(GaugedResult) results;
    const Global *ranges[DEVICE_END];
} Gauges;
