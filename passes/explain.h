/* Each named value's device and the reason for it, and the copies between devices. */
#pragma once

#include "ir/graph.h"

/*
 * Takes a program as LAST_CHECKING_PASS leaves it, and writes a table or JSON. `name`, unless it is
 * NULL, picks the rows of that name or shell pattern. Abandons if there are none.
 */
void explain_program(const Program *program, const char *name, bool as_json, Text *out);
