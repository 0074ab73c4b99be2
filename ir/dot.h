/* The graph as a Graphviz picture: a box for each entry point, and a colour for each device. */
#pragma once

#include "ir/graph.h"

void print_dot(const Program *program, Text *out);
