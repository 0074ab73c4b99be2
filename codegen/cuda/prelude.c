/* Picks the sections of prelude.cuh that a model's kernels need. Its source includes nothing. */
#include "codegen/cuda/source.h"

#include <ctype.h>
#include <string.h>

#include "ir/embed.h"

#define PART(file) CONTENTS_OF(MLOWER_CUDA_FOLDER "/" file)
EMBED(cuda_prelude,
      PART("prelude.cuh") PART("matmul.cuh") PART("attention_tiles.cuh") PART("attention.cuh"));

static const char marker[] = "\n//@ ";

typedef struct {
    const char *names, *text;
    bool is_needed;
} Section;

static bool is_name_character(char c) {
    return isalnum((unsigned char)c) || c == '_';
}

/* Adds the words of CUDA C to a set, but for those in comments. */
static void collect_words(Table *words, const char *code) {
    while (*code) {
        size_t length = 0;
        while (is_name_character(code[length]))
            length++;
        if (length)
            *table_slot(words, code, length) = words;
        code += length ? length : strncmp(code, "//", 2) == 0 ? strcspn(code, "\n") : 1;
    }
}

static bool has_any(const Table *words, const char *names) {
    while (*names) {
        size_t length = strcspn(names, " ");
        if (table_find(words, names, length))
            return true;
        names += length + (names[length] == ' ');
    }
    return false;
}

void print_prelude(const Source *s, Text *out) {
    Arena *arena = s->ctx->arena;
    VEC(Section) sections = {0};
    for (const char *start = strstr(cuda_prelude, marker); start;) {
        const char *names = start + strlen(marker), *text = strchr(names, '\n');
        start = strstr(text, marker);
        size_t length = start ? (size_t)(start - text) : strlen(text);
        VEC_PUSH(arena, sections,
                 (Section){.names = arena_string(arena, names, (size_t)(text - names)),
                           .text = arena_string(arena, text, length)});
    }
    Table words = {.arena = arena};
    collect_words(&words, text_string(&s->text));
    for (int i = sections.count - 1; i >= 0; i--) {
        Section *section = &sections.items[i];
        section->is_needed = has_any(&words, section->names);
        if (section->is_needed)
            collect_words(&words, section->text);
    }
    VEC_EACH (section, sections)
        if (section->is_needed)
            text_append(out, section->text);
}
