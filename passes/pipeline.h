/* The passes, in the order that takes a traced program to a scheduled one. */
#pragma once

#include "ir/graph.h"

typedef struct {
    bool insert_transfers;
    Precision precision;
    bool is_library; /* its caller may go on after a step that fails, which must change nothing */
    bool no_fusion;  /* a kernel for each operation: the reference for fusion's tests */
    int64_t buffer_gap; /* bytes left between buffers, so that a checker sees an overrun */
} PassOptions;

typedef struct {
    const char *name;
    void (*run)(Program *program, const PassOptions *options);
    Stage needs; /* the stage that it takes */
    const char *summary;
} Pass;

/* The last pass that can find a mistake in a description. `check` and `explain` stop after it. */
#define LAST_CHECKING_PASS "optimizers"

int pass_count(void);
const Pass *pass_at(int index);
const Pass *pass_named(const char *name); /* or NULL */

/* Runs and verifies one pass. Abandons if it reported an error. */
void run_pass(const Pass *pass, Program *program, const PassOptions *options);
