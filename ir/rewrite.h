/* Changing a function in one linear sweep. */
#pragma once

#include "ir/build.h"

/*
 * Gives `value` itself to keep it, or what stands for it from now on (NULL drops a sink). Its
 * operands have been replaced already, and whatever the rule builds comes before it. Old values
 * keep their ids until the sweep ends, and new ones get higher ids.
 */
typedef Value *(*RewriteRule)(Builder *b, Value *value, void *state);

/* Bindings follow their values. */
void rewrite_function(Function *function, RewriteRule rule, void *state);

/* Removes the values that no output or store needs, and their bindings. */
void remove_dead_values(Function *function);

/* Makes each value's id its place in the list again. */
void renumber_values(Function *function);

/* A new entry point with copies of this one's ports, values and bindings. */
Function *clone_function(const Function *function, EntryKind kind);

/* Replaces the text by bytes that are equal for two values of the same operation on the same
 * operands. */
void write_value_key(Text *key, const Value *value);
