/* The scalars that an entry point works out for its updates, each once. */
#pragma once

#include "passes/optimizers/updates.h"

/*
 * Which of a parameter's updates in a step this is. Where every step makes the same ones, the count
 * that an optimizer keeps in PyTorch follows from CONTROL_STEP, and is stored nowhere.
 */
typedef struct {
    int index, count;
} Turn;

typedef struct {
    Function *function;
    const Function *schedule;         /* or NULL */
    Schedules *schedules[DEVICE_END]; /* by group */
    Table counts, factors;
} FactorCache;

/* Adds ENTRY_RATES. `schedule` may be NULL. */
void add_rates(Program *program, const Function *schedule);

FactorCache start_factors(Function *function, const Function *schedule);
/* How many updates the parameter has had after this one: an f64, on the device that counts. */
Value *update_count(FactorCache *cache, Builder b, Turn turn);
/* On the builder's device. */
const Factors *factors_for(FactorCache *cache, Builder b, int group, Turn turn, DType dtype);
/* For a parameter with a stored count, which is on the builder's device. */
Factors factors_at_count(FactorCache *cache, Builder b, int group, Value *count, DType dtype);
