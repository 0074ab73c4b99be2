#pragma once

#include "ir/graph.h"

/* Reads `ctx->source` as text IR, and verifies it. Abandons with `error[syntax]` if it is wrong. */
Program *parse_program(Context *ctx);
