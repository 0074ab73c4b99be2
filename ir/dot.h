/* The graph as a Graphviz picture, with a colour for each device. */
#pragma once

#include "ir/graph.h"

/* dot.c: every value, in a frame for each entry point. */
void print_dot(const Program *program, Text *out);
/* module_dot.c: a box for each module down to this depth. `marks` is by id, or NULL. */
void print_module_dot(const Function *function, int64_t depth, const ConflictMark *marks,
                      Text *out);

/* What the two share. */
void print_dot_header(const Program *program, Text *out);
void print_label_line(Text *out, const char *line); /* of a label, which is in double quotes */
const char *device_colour(Device device);
/* The name of the port or the global that the value reads or writes, or NULL. */
const char *value_subject(const Function *function, const Value *value);
