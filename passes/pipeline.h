/* The passes, in the order that takes a traced program to a scheduled one. */
#pragma once

#include "ir/graph.h"

typedef struct {
    const char *name;
    void (*run)(Program *program);
    Stage needs; /* the stage that it takes */
    const char *summary;
} Pass;

/* The last pass that can find a mistake in a description. `check` and `explain` stop after it. */
#define LAST_CHECKING_PASS "watch"

int pass_count(void);
const Pass *pass_at(int index);
const Pass *pass_named(const char *name); /* or NULL */

/* Runs and verifies one pass. Abandons if it reported an error. */
void run_pass(const Pass *pass, Program *program);
