/*
 * A temporary folder beside an output. Files are made there and renamed into place when all are
 * whole, so a build that fails, races with another or is interrupted leaves nothing half written.
 */
#pragma once

#include <signal.h>

#include "ir/context.h"

typedef struct {
    const char *file; /* in the workspace */
    const char *target;
} Delivery;

typedef struct {
    Context *ctx;
    const char *folder;
    const char *output;
    sigset_t outer_mask;
    VEC(Delivery) deliveries;
} Workspace;

/*
 * Runs `body` in a workspace beside `output`, and makes its deliveries if it returns. Signals that
 * would end the process wait until the folder is gone. Abandons if `body` does.
 */
void with_workspace(Context *ctx, const char *output, void (*body)(Workspace *, void *),
                    void *argument);

/* Whether a signal has come that will end the process once it is let in. */
bool is_interrupted(void);

const char *workspace_path(const Workspace *workspace, const char *name);
/* These return the file's path. `name` may have folders in it. */
const char *workspace_write(Workspace *workspace, const char *name, const void *data, size_t bytes);
const char *workspace_write_text(Workspace *workspace, const char *name, const Text *text);
/* `target` is in the folder of the output. */
void workspace_deliver(Workspace *workspace, const char *file, const char *target);

/* Abandons unless a file can be renamed to `target`. */
void check_target(Context *ctx, const char *target);

/* With its final slash: "./" for a bare name. */
const char *folder_of(Arena *arena, const char *path);
