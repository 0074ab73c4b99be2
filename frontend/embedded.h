/* The text files that the build puts into the compiler. */
#pragma once

typedef struct {
    const char *path; /* from frontend/; NULL ends the table */
    const char *text;
} EmbeddedFile;

extern const EmbeddedFile embedded_files[];
