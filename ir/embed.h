/* Puts files into the compiler as it is built, so that it is one relocatable file. */
#pragma once

/* A row of a table that cmake/embed.cmake makes. */
typedef struct {
    const char *path; /* NULL ends the table */
    const char *text;
} EmbeddedFile;

#define CONTENTS_OF(path) ".incbin \"" path "\"\n"

/*
 * Defines `name` as one or more CONTENTS_OF, with a NUL after them at `name##_end`. The build does
 * not see these files by itself: list them in the source's OBJECT_DEPENDS.
 */
#define EMBED(name, contents)                                                                      \
    __asm__(".pushsection .rodata\n" #name ":\n" contents #name "_end:\n.byte 0\n.popsection\n");  \
    extern const char(name)[] __attribute__((visibility("hidden"))),                               \
        name##_end[] __attribute__((visibility("hidden")))
