/*
 * The k-th shards of all tensors go together, and a tensor that is given once goes with them all:
 *
 *   x      [8, 5] [4, 5]    one table of 12 rows; a batch may take rows of both shards
 *   label  [12]
 *
 *   x      [8, 5] [4, 9]    two tables, since the rows of `x` differ in a size
 *   label  [8]    [4]
 */
#include "runtime/command/tables.h"

#include <inttypes.h>
#include <string.h>

#include "runtime/command/shard_sizes.h"

typedef struct {
    MlrtCommand *command;
    const MlrtEntry *declared;
    MlrtColumn *columns;
    int64_t shard_count;       /* the most that a column has */
    const MlrtEntry **entries; /* for each shard */
} Shards;

static int64_t rows_at(const MlrtColumn *column, int64_t shard) {
    return mlrt_row_count(&mlrt_array_at(column, shard)->tensor);
}

MlrtQuoted mlrt_files_phrase(const MlrtColumn *column) {
    MlrtQuoted phrase;
    snprintf(phrase.text, sizeof phrase.text, "%s%s", mlrt_array_at(column, 0)->path,
             column->shard_count > 1
                 ? mlrt_phrase(" and %" PRId64 " more", column->shard_count - 1).text
                 : "");
    return phrase;
}

static bool has_one_batch_a_shard(const Shards *shards, int64_t input) {
    for (int64_t k = 0; k < shards->shard_count; k++)
        if (rows_at(&shards->columns[input], k) !=
            mlrt_row_count(&shards->entries[k]->inputs[input].tensor))
            return false;
    return true;
}

/* As a mask [length, length] has: its rows follow a size, but not the one that counts a batch's. */
static bool has_rows_of_its_own(const Shards *shards, int64_t input) {
    const MlrtAxis *first = shards->declared->inputs[input].axes;
    int64_t row_size = mlrt_row_size(shards->command->model, shards->declared);
    return first && first->sizes && (row_size < 0 || !(first->sizes & mlrt_size_bit(row_size)));
}

/* Where several shards each hold just one batch of everything, they are the batches. */
static void mark_constants(Shards *shards) {
    bool has_longer = false;
    for (int64_t i = 0; i < shards->declared->input_count; i++) {
        shards->columns[i].is_constant = has_one_batch_a_shard(shards, i);
        has_longer |= !shards->columns[i].is_constant;
    }
    for (int64_t i = 0; i < shards->declared->input_count; i++) {
        MlrtColumn *column = &shards->columns[i];
        bool takes_rows = mlrt_row_count(&shards->declared->inputs[i].tensor) > 0;
        bool is_target = shards->declared->inputs[i].is_target;
        if (column->shard_count > 1 && takes_rows &&
            (has_longer ? is_target : !has_rows_of_its_own(shards, i)))
            column->is_constant = false;
    }
}

static bool have_equal_bytes(const MlrtArray *a, const MlrtArray *b) {
    return a->tensor.dtype == b->tensor.dtype && mlrt_same_shape(&a->tensor, &b->tensor) &&
           a->is_big_endian == b->is_big_endian && a->is_column_major == b->is_column_major &&
           !memcmp(a->data, b->data, mlrt_tensor_bytes(&a->tensor));
}

static bool have_equal_sizes(const Shards *shards) {
    for (int64_t k = 1; k < shards->shard_count; k++)
        for (int64_t i = 0; i < shards->command->model->size_name_count; i++)
            if (shards->entries[k]->ranges[i].usual != shards->entries[0]->ranges[i].usual)
                return false;
    return true;
}

static bool can_join(const Shards *shards) {
    bool has_rows = false;
    for (int64_t i = 0; i < shards->declared->input_count; i++) {
        const MlrtColumn *column = &shards->columns[i];
        has_rows |= !column->is_constant;
        for (int64_t k = 1; k < column->shard_count; k++) {
            const MlrtArray *first = mlrt_array_at(column, 0), *other = mlrt_array_at(column, k);
            if (column->is_constant ? !have_equal_bytes(first, other)
                                    : !mlrt_same_row_shape(&first->tensor, &other->tensor))
                return false;
        }
    }
    return has_rows && have_equal_sizes(shards);
}

static void count_rows(MlrtTable *table) {
    table->lead = -1;
    table->rows = table->batch_rows = 1;
    for (int64_t i = 0; i < table->entry->input_count; i++) {
        MlrtColumn *column = &table->columns[i];
        column->batch_rows = mlrt_row_count(&table->entry->inputs[i].tensor);
        column->row_bytes = mlrt_row_bytes(&table->entry->inputs[i].tensor);
        if (column->is_constant)
            column->shard_count = 1;
        for (int64_t k = 0; k < column->shard_count; k++) {
            column->shards[k].first_row = column->rows;
            column->rows += rows_at(column, k);
        }
        if (column->is_constant || (table->lead >= 0 && column->batch_rows >= table->batch_rows))
            continue;
        table->lead = i;
        table->rows = column->rows;
        table->batch_rows = column->batch_rows;
    }
}

static bool can_share_out(const MlrtTable *table, int64_t groups) {
    for (int64_t i = 0; i < table->entry->input_count; i++)
        if (!table->columns[i].is_constant && table->columns[i].batch_rows % groups)
            return false;
    return true;
}

/*
 * A group has a whole number of each column's rows. It is what a size that counts the rows takes
 * for 1, so that a short batch is whole groups; or else a row of the lead, or a batch.
 */
static int64_t count_group_rows(const MlrtModel *model, const MlrtTable *table) {
    int64_t row_size = mlrt_row_size(model, table->entry);
    int64_t counted = row_size < 0 ? 0 : table->entry->ranges[row_size].usual;
    if (table->lead >= 0 && counted > 0 && can_share_out(table, counted))
        return table->batch_rows / counted;
    return table->batch_rows > 0 && can_share_out(table, table->batch_rows) ? 1 : table->batch_rows;
}

static void note_rows(const MlrtColumn *column, MlrtError *error) {
    int64_t batches = column->rows / column->batch_rows;
    mlrt_error_append(
        error, "\nnote: %s: `%s` has %" PRId64 " row%s (%" PRId64 " batch%s of %" PRId64 ")",
        mlrt_files_phrase(column).text, mlrt_array_at(column, 0)->tensor.name, column->rows,
        mlrt_plural(column->rows, "s"), batches, mlrt_plural(batches, "es"), column->batch_rows);
}

static bool check_pair(const MlrtColumn *lead, const MlrtColumn *column, MlrtError *error) {
    if ((__int128)lead->rows * column->batch_rows == (__int128)column->rows * lead->batch_rows)
        return true;
    mlrt_fail(error, "the rows of `%s` and `%s` do not pair up",
              mlrt_array_at(lead, 0)->tensor.name, mlrt_array_at(column, 0)->tensor.name);
    note_rows(lead, error);
    note_rows(column, error);
    if (lead->shard_count != column->shard_count)
        mlrt_error_append(error, "\nnote: a tensor that is given again is a further shard");
    return false;
}

static MlrtColumn one_shard(const MlrtColumn *column, int64_t shard) {
    MlrtColumn part = *column;
    part.shards += MIN(shard, column->shard_count - 1);
    part.shard_count = 1;
    part.rows = rows_at(column, shard);
    return part;
}

/* Totals that agree could hide one shard with a row too many, and another with one too few. */
static bool check_shards_pair(const MlrtColumn *lead, const MlrtColumn *column, MlrtError *error) {
    for (int64_t k = 0; lead->shard_count == column->shard_count && k < lead->shard_count; k++) {
        MlrtColumn first = one_shard(lead, k), second = one_shard(column, k);
        if (!check_pair(&first, &second, error))
            return false;
    }
    return check_pair(lead, column, error);
}

/* One batch of labels beside longer inputs is a mistake, and so is the reverse. */
static bool may_be_constant(const MlrtTable *table, int64_t input) {
    const MlrtEntry *entry = table->entry;
    if (entry->inputs[input].is_target)
        return table->columns[input].batch_rows == 0;
    for (int64_t i = 0; i < entry->input_count; i++)
        if (!entry->inputs[i].is_target && !table->columns[i].is_constant)
            return true;
    return table->columns[input].batch_rows != table->batch_rows;
}

static bool check_rows(const MlrtTable *table, MlrtError *error) {
    for (int64_t i = 0; table->lead >= 0 && i < table->entry->input_count; i++) {
        const MlrtColumn *column = &table->columns[i], *lead = &table->columns[table->lead];
        if (column->is_constant && may_be_constant(table, i))
            continue;
        if (column->rows == 0)
            return mlrt_fail(error, "%s: `%s` has no rows", mlrt_files_phrase(column).text,
                             mlrt_array_at(column, 0)->tensor.name);
        if (!check_shards_pair(lead, column, error))
            return column->is_constant && table->entry->inputs[i].is_target &&
                   mlrt_error_append(error, "\nhelp: what is the same at every step belongs in an "
                                            "input or a buffer");
    }
    return true;
}

/* The columns of one shard, which cannot be joined with the others. */
static MlrtColumn *columns_of_shard(const Shards *shards, int64_t shard) {
    MlrtArena *arena = &shards->command->arena;
    int64_t count = shards->declared->input_count;
    MlrtColumn *columns = mlrt_allocate(arena, count, sizeof *columns);
    for (int64_t i = 0; columns && i < count; i++) {
        const MlrtColumn *column = &shards->columns[i];
        if (column->shard_count < shards->shard_count &&
            !(column->shard_count == 1 && column->is_constant)) {
            mlrt_fail(arena->error,
                      "the %" PRId64
                      " shards differ in their sizes or constants, so each needs its "
                      "own `%s`, but it is given %" PRId64 " time%s",
                      shards->shard_count, mlrt_array_at(column, 0)->tensor.name,
                      column->shard_count, mlrt_plural(column->shard_count, "s"));
            return NULL;
        }
        columns[i] = one_shard(column, shard);
        columns[i].rows = 0;
    }
    return columns;
}

MlrtTable *mlrt_make_tables(MlrtCommand *command, const MlrtEntry *declared, MlrtColumn *columns,
                            int64_t *count) {
    Shards shards = {command, declared, columns, .shard_count = 1};
    for (int64_t i = 0; i < declared->input_count; i++)
        shards.shard_count = MAX(shards.shard_count, columns[i].shard_count);
    shards.entries = mlrt_allocate(&command->arena, shards.shard_count, sizeof *shards.entries);
    for (int64_t k = 0; k < shards.shard_count && !command->error.failed; k++)
        shards.entries[k] = mlrt_entry_for_shard(command, declared, columns, k);
    if (command->error.failed)
        return NULL;
    mark_constants(&shards);
    *count = can_join(&shards) ? 1 : shards.shard_count;
    MlrtTable *tables = mlrt_allocate(&command->arena, *count, sizeof *tables);
    for (int64_t k = 0; tables && k < *count; k++) {
        tables[k].entry = shards.entries[k];
        tables[k].columns = *count == 1 ? columns : columns_of_shard(&shards, k);
        if (!tables[k].columns)
            return NULL;
        count_rows(&tables[k]);
        tables[k].group_rows = count_group_rows(command->model, &tables[k]);
        if (!check_rows(&tables[k], &command->error))
            return NULL;
    }
    return tables;
}

/* It must take the same rows in the same proportions. Another listed size's outputs must join. */
int64_t mlrt_entry_rows(const MlrtTable *table, const MlrtEntry *entry) {
    int64_t lead_rows = table->lead < 0 ? 1 : mlrt_row_count(&entry->inputs[table->lead].tensor);
    if (mlrt_find_misshapen(table->columns, 0, entry) >= 0)
        return 0;
    for (int64_t i = 0; i < entry->input_count; i++) {
        const MlrtColumn *column = &table->columns[i];
        int64_t rows = mlrt_row_count(&entry->inputs[i].tensor);
        if (column->is_constant ? rows != column->batch_rows
                                : rows * table->batch_rows != column->batch_rows * lead_rows)
            return 0;
    }
    for (int64_t i = 0; entry->size != table->entry->size && i < entry->output_count; i++)
        if (!mlrt_same_row_shape(&entry->outputs[i].tensor, &table->entry->outputs[i].tensor))
            return 0;
    return lead_rows;
}
