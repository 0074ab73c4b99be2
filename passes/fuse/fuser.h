/*
 * Fusion turns a function's values into launches, in four steps:
 *
 *   roots.c    picks the values that go through memory
 *   emit.c     makes a kernel for each, into which inline.c folds all the others
 *   order.c    merges each new kernel into an earlier one, where their dependencies allow
 *   finish.c   drops the stores that merging left unread, adds replays, and shares equal kernels
 */
#pragma once

#include "passes/fuse/draft.h"
#include "passes/layout.h"
#include "passes/pipeline.h"

/* Where a value's elements lie. */
typedef struct {
    Buffer *buffer;
    View view;
} BufferView;

typedef struct {
    bool is_root;
    int users;
    int readers;    /* the kernels that will read it, at most; 2 stands for more too */
    int data_users; /* how often it is an operand; OP_SECOND_RESULT reads no data, so is left out */
    const Value *second_result;
    const Value *attention_grads[2]; /* of the queries and the keys, that use these statistics */
    const Value *joiner; /* a concat of which it is a part, or a view of it that leads to one */
    bool has_siblings;   /* a GPU's matmul that is likely to be batched with others */
    int last_need;       /* the id of the last value whose kernel reads this one */
    /* A merge that takes this value where its condition fails. `last_need` leaves it out. */
    const Value *kept_for;
    const Value *successor; /* the write or merge that has its memory next; or NULL */
    Dim unread[2];          /* of an OP_ARGSORT, as in Kernel */
    const Global *ends_in;  /* the global that it is stored to, perhaps after more writes */
    BufferView *place;      /* once it is in memory */
    BufferView *second_buffer_view;
    BufferView *transposed; /* a copy of a weight, with another axis fastest */
    BufferView *reserved;   /* for a concat into which a part has been written ahead */
} ValueFacts;

/* The launches that touch a buffer last. */
typedef struct {
    Draft *writer, *reader;
} BufferUse;

/* What the entry points of a program share. */
typedef struct {
    Program *program;
    Table kernels, literals, fault_sites;
} Sharing;

typedef struct {
    Sharing *sharing;
    const Options *options;
    Function *function;
    Arena *arena; /* gone once the function is scheduled */
    ValueFacts *facts;
    Layout *layouts;
    Table fixed_buffers; /* those outside the scratch region */
    VEC(BufferUse) uses; /* by buffer id */
    VEC(Draft *) drafts, unused_drafts;
    Draft *last_scalar[DEVICE_END];
    Draft merged, spare;
    int64_t clock;
    Guard guard;            /* of the drafts that are made */
    const Draft *last_size; /* which no later draft may pass; or NULL */
    /* The id of the last size at which a library's call may stop, so no global changes before. */
    int last_stop;
    bool is_second_round;
    int nested_concats; /* that are looking for their place in an outer one */
    int segment_count;  /* the most to replay for `--memory`; afterwards, how many were */
} Fuser;

/* fuse.c */
/* `segment_counts` has each function's `Fuser.segment_count`, before and after. */
void fuse_program(Program *program, int *segment_counts);

/* roots.c */
void choose_roots(Fuser *f);
Value *behind_views(Value *value);

/* siblings.c */
void find_siblings(Fuser *f);

/* buffers.c */
Buffer *scratch_buffer(Fuser *f, Device device, Type type);
Buffer *buffer_like(Fuser *f, const Buffer *temporary);
Buffer *global_buffer(Fuser *f, const Global *global);
/* For an input, a load, a control or a literal. */
Buffer *source_buffer(Fuser *f, const Value *source);
Buffer *fault_buffer(Fuser *f, const Value *check);

/* buffer_views.c */
enum { MOST_VIEWS_FOLLOWED = 4 };
void set_buffer_view(Fuser *f, const Value *value, BufferView place);
BufferView new_buffer_view(Fuser *f, const Value *value, View view);
/* In the layout that was chosen for it. */
BufferView natural_buffer_view(Fuser *f, const Value *value);
void write_value(Fuser *f, Value *value, BufferView place);
/* Under the value's own guard, and not that of the user that asks for it. */
void write_for_all_users(Fuser *f, Value *value, BufferView place);
/* Follows views to a value that is in memory. NULL if there is none, or no one view reaches it. */
Value *find_buffer_view(Fuser *f, Value *value, BufferView *place);
/* Where a value lies; it is stored first, if need be. */
BufferView buffer_view_of(Fuser *f, Value *value);
BufferView store_row_major(Fuser *f, Value *value);
/* Stores a value that a kernel cannot index; at last in row-major order, which any index can reach.
 */
void store_obstacle(Fuser *f, Value *value);

/* writes.c */
BufferView emit_write(Fuser *f, Value *write);
BufferView emit_merge(Fuser *f, const Value *merge);

/* emit.c */
void emit_function(Fuser *f);

/* matmuls.c */
BufferView emit_matmul(Fuser *f, const Value *matmul);

/* concats.c */
BufferView emit_concat(Fuser *f, const Value *concat);
/* Where a concat wants this value, if that is all that it is for. */
bool find_destination(Fuser *f, const Value *value, BufferView *place);

/* attention.c */
BufferView emit_attention(Fuser *f, const Value *value);

/* inline.c */
/* A kernel that writes `value` to `place`. A root is computed; any other value is copied. */
Draft *draft_of_value(Fuser *f, Value *value, BufferView place, bool computes_root);
Draft *draft_of_matmul(Fuser *f, const Value *matmul, BufferView x, BufferView y,
                       BufferView result);
Draft *draft_of_fft(Fuser *f, const Value *fft, Buffer *result, const BufferView *parts, int count);
/* `operands` are by WinogradOperand. */
Draft *draft_of_winograd(Fuser *f, const Value *value, Buffer *result, const BufferView *operands);

/* order.c */
Draft *new_draft(Fuser *f, const Value *value, KernelKind kind);
void discard_draft(Fuser *f, Draft *draft);
void schedule_draft(Fuser *f, Draft *draft);
/* Schedules the drafts again, in their order, to merge sums. False if no target can use that. */
bool merge_finished_sums(Fuser *f);

/* segments.c; see timeline.h */
void add_replays(Fuser *f);

/* budget.c */
/* For `fuse_program`. Abandons if no counts meet `--memory`. */
int *segments_for_budget(Program *program);

/* overwrite.c */
/* `drafts` is in its final order, with NULL for those that were dropped. */
void overwrite_last_reads(Fuser *f);

/* finish.c */
void finish_schedule(Fuser *f);
