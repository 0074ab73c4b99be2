/* The values of a model's named sizes, and its entry points at those values. */
#pragma once

#include "runtime/entries.h"

typedef struct {
    int64_t values[MLRT_MOST_SIZES]; /* for each of `MlrtModel.size_names` */
} MlrtSizes;

/* A set of named sizes has a bit for each. */
static inline uint64_t mlrt_size_bit(int64_t size) {
    return (uint64_t)1 << size;
}

MlrtSizes mlrt_usual_sizes(const MlrtModel *model, const MlrtEntry *entry);
/* Gives the size's number. Fails, with -1, if there is none of this name or it cannot be `value`.
 */
int64_t mlrt_choose_size(const MlrtModel *model, MlrtSizes *sizes, const char *name, int64_t value,
                         MlrtError *error);
/* Fails with the size's name, the value and the range. */
bool mlrt_check_in_range(const MlrtModel *model, int64_t size, int64_t value, MlrtError *error);

/* The variant that has the listed sizes of `entry`, and takes these values of the others. */
const MlrtEntry *mlrt_variant_at(const MlrtModel *model, const MlrtEntry *entry,
                                 const MlrtSizes *sizes);
/* A copy of that variant, with these as its usual sizes and shapes. NULL on failure. */
const MlrtEntry *mlrt_entry_at(MlrtArena *arena, const MlrtModel *model, const MlrtEntry *entry,
                               const MlrtSizes *sizes);

/* An axis of a port whose `tensor` and `dims` these are. `sizes` are by slot. */
static inline int64_t mlrt_extent(const MlrtTensor *tensor, const MlrtDim *dims, int64_t axis,
                                  const int64_t *sizes) {
    return dims ? mlrt_dim(dims[axis], sizes) : tensor->shape[axis];
}

int64_t mlrt_port_bytes(const MlrtTensor *tensor, const MlrtDim *dims, const int64_t *sizes);

static inline bool mlrt_is_from_data(const MlrtModel *model, MlrtDim dim) {
    return dim.last_slot >= model->size_name_count;
}
