/* Runs a program of the toolchain. No shell sees the words, so any path is safe. */
#pragma once

#include "codegen/workspace.h"

typedef struct {
    Workspace *workspace;
    Strings words;    /* the first names the program */
    const char *help; /* for the error, if it fails; or NULL */
} Tool;

/* Adds the words up to a NULL. */
void tool_add(Tool *tool, const char *const *words);
#define TOOL_ADD(tool, ...) tool_add(tool, (const char *const[]){__VA_ARGS__, NULL})

/* Abandons, with what the program printed, if it fails. */
void tool_run(Tool *tool);
/* The same for several in one workspace, as many at a time as there are cores. */
void tools_run(Tool *tools, int count);
/* Runs it, and gives what it printed on standard output. */
const char *tool_output(Tool *tool);

/* Where the PATH has this program, or NULL. */
const char *tool_find(Arena *arena, const char *name);
