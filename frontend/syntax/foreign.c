/* Files that people give in place of a description, and what to do with each. */
#include <string.h>

#include "frontend/syntax/source.h"

#define EXPORT "`mlower.export(model, \"model.json\", inputs)`"

enum { SAMPLE_BYTES = 4096 };

typedef struct {
    const unsigned char *bytes;
    size_t length;
} Sample;

static bool has_at(Sample sample, size_t offset, const char *text) {
    return sample.length >= offset + strlen(text) &&
           !memcmp(sample.bytes + offset, text, strlen(text));
}

static bool has(Sample sample, const char *text) {
    return memmem(sample.bytes, sample.length, text, strlen(text)) != NULL;
}

/* The header's length takes 8 bytes, and is far below 4 GiB. */
static bool is_safetensors(Sample sample) {
    return has_at(sample, 8, "{") && !memcmp(sample.bytes + 4, (char[4]){0}, 4);
}

/* A protocol buffer whose field 1 is a small version, followed by the producer or the graph. */
static bool is_onnx(Sample sample) {
    return sample.length > 2 && sample.bytes[0] == 0x08 && sample.bytes[1] < 0x20 &&
           sample.bytes[2] && strchr("\x12\x1a\x22\x28\x32\x3a\x42", sample.bytes[2]);
}

/* A description starts with a brace or a comment. */
static bool is_python(Sample sample) {
    size_t start = has_at(sample, 0, "\xef\xbb\xbf") ? 3 : 0;
    while (start < sample.length && sample.bytes[start] <= ' ')
        start++;
    if (has_at(sample, start, "{") || has_at(sample, start, "/"))
        return false;
    static const char *const signs[] = {"import torch", "from torch", "nn.Module", "def forward("};
    for (int i = 0; i < COUNT_OF(signs); i++)
        if (has(sample, signs[i]))
            return true;
    return has_at(sample, start, "import ") || has(sample, "\nimport ") || has(sample, "\ndef ");
}

static _Noreturn void refuse(Context *ctx, const char *kind, const char *help) {
    add_help(ctx, report_error(ctx, CODE_FILE, (Span){0}, "this is %s, not a description", kind),
             "%s", help);
    context_abandon(ctx);
}

void refuse_foreign_file(Context *ctx, const void *bytes, size_t length) {
    Sample sample = {bytes, MIN(length, SAMPLE_BYTES)};
    bool is_zip = has_at(sample, 0, "PK\3\4");
    if (is_safetensors(sample))
        refuse(ctx, "a safetensors file",
               "it holds weights or data alone. Write the description from PyTorch with " EXPORT
               ", and give this file to the built model, with `--weights` or `--data`");
    if ((is_zip && (has(sample, ".pkl") || has(sample, "/.format_version") ||
                    has(sample, "/archive_format") || has(sample, "/data/"))) ||
        has_at(sample, 0, "\x80\x02\x8a\x0a"))
        refuse(
            ctx, "a PyTorch archive",
            "make the model in Python, load this into it, and write its description with " EXPORT);
    if (is_onnx(sample))
        refuse(ctx, "an ONNX model",
               "mlower does not read ONNX. Start from the PyTorch model that it came from, "
               "with " EXPORT);
    if (has_at(sample, 0, "```"))
        refuse(ctx, "Markdown", "remove the lines with ``` before and after the description");
    if (is_python(sample))
        refuse(ctx, "Python source",
               "add " EXPORT " to it, run it with Python, and build `model.json`. To find "
               "its device faults, run it with `python -m mlower check`");
}
