/* Turns one instruction into steps. A modifier that nothing here takes makes it unknown. */
#include "tests/simulated_gpu/ptx/mnemonic.h"

#include <fenv.h>
#include <string.h>

static bool is_wide(Type type) {
    return type_bytes(type) == 8;
}

static bool is_float(Type type) {
    return type == TYPE_f32 || type == TYPE_f64;
}

static void emit_operation(Decoder *decoder, const Operation *operation, int rounding, Operand to,
                           const Operand from[3]) {
    bool fits = to.bank == BANK_REGISTERS && to.wide == is_wide(operation->to);
    for (int i = 0; i < 3; i++)
        fits &= from[i].wide == is_wide(operation->from[i]);
    if (!fits)
        unknown_ptx(decoder->statement);
    emit(decoder, (Step){.kind = rounding == FE_TONEAREST ? STEP_COMPUTE : STEP_COMPUTE_ROUNDED,
                         .detail = rounding,
                         .apply = operation->apply,
                         .to = to,
                         .from = {from[0], from[1], from[2]}});
}

void compute(Decoder *decoder, const char *name, Operand to, const Operand from[3]) {
    emit_operation(decoder, require_operation(decoder, name), FE_TONEAREST, to, from);
}

/* The same, into a temporary. */
static Operand computed(Decoder *decoder, const char *name, const Operand from[3]) {
    const Operation *operation = require_operation(decoder, name);
    Operand to = temporary(decoder, is_wide(operation->to));
    emit_operation(decoder, operation, FE_TONEAREST, to, from);
    return to;
}
#define COMPUTED(decoder, name, ...) computed(decoder, name, (Operand[3]){__VA_ARGS__})

static Operand next_operand(Decoder *decoder, Type type) {
    expect(&decoder->lexer, ",");
    return read_operand(decoder, type);
}

/* Loads, stores and conversions may name a register that is wider than their type. */
static Operand narrowed(Decoder *decoder, Operand operand, Type type) {
    return operand.wide && !is_wide(type) ? COMPUTED(decoder, "cvt_u32_u64", operand) : operand;
}

static Operand landing_for(Decoder *decoder, Operand to, Type type) {
    bool extends = to.wide != is_wide(type) || type == TYPE_s8 || type == TYPE_s16;
    return extends ? temporary(decoder, is_wide(type)) : to;
}

static void extend(Decoder *decoder, Operand to, Operand landing, Type type) {
    if (to.offset != landing.offset)
        COMPUTE(decoder, typed("cvt", to.wide ? TYPE_u64 : TYPE_u32, type).text, to, landing);
}

static void decode_arithmetic(Decoder *decoder, Mnemonic *mnemonic) {
    static const int roundings[] = {FE_TONEAREST, FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD,
                                    FE_UPWARD};
    static const char *const to_whole[] = {"rni", "rzi", "rmi", "rpi", NULL};
    int rounding = roundings[1 + TAKE_ONE_OF(mnemonic, "rn", "rz", "rm", "rp")];
    int whole = take_first(mnemonic, to_whole);
    bool flushes = take_modifier(mnemonic, "ftz");
    bool saturates = is_float(mnemonic->types[0]) && take_modifier(mnemonic, "sat");
    TAKE_ONE_OF(mnemonic, "approx", "full");
    const Operation *operation = take_operation(decoder, mnemonic->opcode, mnemonic);
    if (rounding != FE_TONEAREST && !is_float(operation->to))
        unknown_ptx(decoder->statement);

    Operand to = read_operand(decoder, operation->to), from[3] = {0};
    for (int i = 0; i < 3 && operation->from[i]; i++) {
        Type type = operation->from[i];
        from[i] = narrowed(decoder, next_operand(decoder, type), type);
        if (flushes && is_float(type))
            from[i] = COMPUTED(decoder, TYPED("ftz", type), from[i]);
        if (whole >= 0)
            from[i] = COMPUTED(decoder, TYPED(to_whole[whole], type), from[i]);
    }
    bool is_extreme = token_is(mnemonic->opcode, "min") || token_is(mnemonic->opcode, "max");
    if (is_extreme && token_is(decoder->lexer, ",")) {
        from[0] = computed(decoder, operation->name, from);
        from[1] = next_operand(decoder, operation->to);
    }
    Operand result =
        to.wide == is_wide(operation->to) ? to : landing_for(decoder, to, operation->to);
    emit_operation(decoder, operation, rounding, result, from);
    if (flushes && is_float(operation->to))
        COMPUTE(decoder, TYPED("ftz", operation->to), result, result);
    if (saturates)
        COMPUTE(decoder, TYPED("sat", operation->to), result, result);
    extend(decoder, to, result, operation->to);
}

/* add.cc, addc, sub.cc, subc, mad.cc and madc. */
static void decode_with_carry(Decoder *decoder, Mnemonic *mnemonic) {
    bool wide = is_wide(mnemonic->types[0]), subtracts = *mnemonic->opcode.start == 's';
    Type type = wide ? TYPE_u64 : TYPE_u32;
    bool sets_carry = take_modifier(mnemonic, "cc"), takes_carry = mnemonic->opcode.length == 4;
    Operand to = read_operand(decoder, type), a = next_operand(decoder, type);
    Operand b = next_operand(decoder, type);
    if (*mnemonic->opcode.start == 'm') {
        a = COMPUTED(decoder, take_operation(decoder, lexer_at("mul"), mnemonic)->name, a, b);
        b = next_operand(decoder, type);
    }
    Operand carry = takes_carry ? decoder->carry : constant(decoder, 0, false);
    Operand result = COMPUTED(decoder, TYPED(subtracts ? "difference" : "sum", type), a, b, carry);
    if (sets_carry)
        COMPUTE(decoder, TYPED(subtracts ? "borrow" : "carry", type), decoder->carry, a, b, carry);
    COMPUTE(decoder, TYPED("mov", type), to, result);
}

static void decode_bit_insert(Decoder *decoder, Type type) {
    Operand to = read_operand(decoder, type), bits = next_operand(decoder, type);
    Operand into = next_operand(decoder, type), position = next_operand(decoder, TYPE_u32);
    Operand field = COMPUTED(decoder, "field_u32", position, next_operand(decoder, TYPE_u32));
    COMPUTE(decoder, TYPED("insert", type), to, bits, into, field);
}

/* values := operand | "{" operand ("," operand)* "}" */
static uint32_t read_values(Decoder *decoder, Type type, Operand values[MAX_VECTOR]) {
    bool braced = accept(&decoder->lexer, "{");
    uint32_t count = 0;
    do
        values[count++] = read_operand(decoder, type);
    while (braced && count < MAX_VECTOR && accept(&decoder->lexer, ","));
    if (braced)
        expect(&decoder->lexer, "}");
    return count;
}

/* With braces on either side, mov packs or unpacks. */
static void decode_move(Decoder *decoder, Type type) {
    Operand to[MAX_VECTOR], from[MAX_VECTOR];
    uint32_t bits = 8 * type_bytes(type);
    uint32_t targets = read_values(decoder, token_is(decoder->lexer, "{") ? TYPE_u32 : type, to);
    expect(&decoder->lexer, ",");
    uint32_t sources = read_values(decoder, token_is(decoder->lexer, "{") ? TYPE_u32 : type, from);
    if (targets > 1) {
        for (uint32_t i = 0; i < targets; i++)
            COMPUTE(decoder, TYPED("unpack", type), to[i], from[0],
                    constant(decoder, i * bits / targets, false));
    } else if (sources > 1) {
        for (uint32_t i = 0; i < sources; i++)
            COMPUTE(decoder, TYPED("pack", type), to[0], to[0], from[i],
                    constant(decoder, i * bits / sources, false));
    } else {
        COMPUTE(decoder, TYPED("mov", type), to[0], from[0]);
    }
}

static void decode_address_conversion(Decoder *decoder, Mnemonic *mnemonic) {
    const char *name = take_modifier(mnemonic, "to") ? "sub_u64" : "add_u64";
    uint64_t window = take_space(mnemonic) == SPACE_GLOBAL ? 0 : GENERIC_WINDOW;
    Operand to = read_operand(decoder, TYPE_u64), from = next_operand(decoder, TYPE_u64);
    COMPUTE(decoder, name, to, from, constant(decoder, window, true));
}

static Transfer *new_transfer(Decoder *decoder, Mnemonic *mnemonic) {
    Transfer *transfer = NEW(&decoder->module->arena, Transfer);
    transfer->space = take_space(mnemonic);
    transfer->element_bytes = type_bytes(mnemonic->types[0]);
    transfer->count = 1U << (1 + TAKE_ONE_OF(mnemonic, "v2", "v4", "v8"));
    TAKE_ONE_OF(mnemonic, "nc", "volatile", "ca", "cg", "cs", "lu", "cv", "wb", "wt");
    return transfer;
}

/* address := "[" operand ["+" NUMBER] "]" */
static Operand read_address(Decoder *decoder, Transfer *transfer) {
    expect(&decoder->lexer, "[");
    Operand base = read_operand(decoder, TYPE_u64);
    if (accept(&decoder->lexer, "+"))
        transfer->displacement = (int64_t)take_number(&decoder->lexer);
    expect(&decoder->lexer, "]");
    return base;
}

static void read_transferred(Decoder *decoder, const Transfer *transfer, Type type,
                             Operand *values) {
    if (read_values(decoder, type, values) != transfer->count)
        unknown_ptx(decoder->statement);
}

static void decode_load(Decoder *decoder, Mnemonic *mnemonic) {
    Transfer *transfer = new_transfer(decoder, mnemonic);
    Type type = mnemonic->types[0];
    Operand to[MAX_VECTOR] = {0};
    read_transferred(decoder, transfer, type, to);
    expect(&decoder->lexer, ",");
    int named = find_variable(decoder, lexer_at(decoder->lexer.start + 1));
    Operand base = read_address(decoder, transfer);
    for (uint32_t i = 0; i < transfer->count; i++)
        transfer->values[i] = landing_for(decoder, to[i], type);

    if (named >= 0 && decoder->kernel->variables.items[named].of_kernel) {
        uint32_t offset = decoder->kernel->variables.items[named].offset + transfer->displacement;
        for (uint32_t i = 0, bytes = transfer->element_bytes; i < transfer->count; i++)
            COMPUTE(decoder, is_wide(type) ? "mov_u64" : "mov_u32", transfer->values[i],
                    parameter_constant(decoder, offset + i * bytes, bytes));
    } else {
        emit(decoder, (Step){.kind = STEP_LOAD, .from = {base}, .transfer = transfer});
    }
    for (uint32_t i = 0; i < transfer->count; i++)
        extend(decoder, to[i], transfer->values[i], type);
}

static void decode_store(Decoder *decoder, Mnemonic *mnemonic) {
    Transfer *transfer = new_transfer(decoder, mnemonic);
    Operand base = read_address(decoder, transfer);
    expect(&decoder->lexer, ",");
    read_transferred(decoder, transfer, mnemonic->types[0], transfer->values);
    for (uint32_t i = 0; i < transfer->count; i++)
        transfer->values[i] = narrowed(decoder, transfer->values[i], mnemonic->types[0]);
    emit(decoder, (Step){.kind = STEP_STORE, .from = {base}, .transfer = transfer});
}

static void decode_atomic(Decoder *decoder, Mnemonic *mnemonic) {
    Transfer *transfer = new_transfer(decoder, mnemonic);
    take_modifier(mnemonic, "relaxed");
    TAKE_ONE_OF(mnemonic, "gpu", "sys");
    const Operation *operation = take_operation(decoder, (Token){"", 0}, mnemonic);
    Type type = operation->to;
    Operand to = read_operand(decoder, type);
    expect(&decoder->lexer, ",");
    Step step = {.kind = STEP_ATOMIC, .apply = operation->apply, .transfer = transfer};
    step.from[0] = read_address(decoder, transfer);
    for (int i = 1; i < 3 && operation->from[i]; i++)
        step.from[i] = next_operand(decoder, type);
    transfer->values[0] = temporary(decoder, is_wide(type));
    emit(decoder, step);
    COMPUTE(decoder, TYPED("mov", type), to, transfer->values[0]);
}

/* shfl.sync.MODE.b32 to["|" in_range], value, lane, bounds, members */
static void decode_shuffle(Decoder *decoder, Mnemonic *mnemonic) {
    int mode = TAKE_ONE_OF(mnemonic, "up", "down", "bfly", "idx");
    if (mode < 0 || !take_modifier(mnemonic, "sync"))
        unknown_ptx(decoder->statement);
    Operand to = read_operand(decoder, TYPE_u32), source = temporary(decoder, false);
    bool tells_range = accept(&decoder->lexer, "|");
    Operand in_range = tells_range ? read_operand(decoder, TYPE_pred) : (Operand){0};
    Operand value = next_operand(decoder, TYPE_u32), lane = next_operand(decoder, TYPE_u32);
    Operand bounds = next_operand(decoder, TYPE_u32), members = next_operand(decoder, TYPE_u32);
    emit(decoder,
         (Step){.kind = STEP_SHUFFLE_SOURCE, .detail = mode, .to = source, .from = {lane, bounds}});
    emit(decoder, (Step){.kind = STEP_SHUFFLE, .to = to, .from = {value, source, members}});
    if (tells_range)
        COMPUTE(decoder, "setp_ge_s32", in_range, source, constant(decoder, 0, false));
}

static void decode_barrier(Decoder *decoder, Mnemonic *mnemonic) {
    if (!take_modifier(mnemonic, "sync"))
        unknown_ptx(decoder->statement);
    Step step = {.kind = take_modifier(mnemonic, "warp") ? STEP_WARP_BARRIER : STEP_BARRIER};
    if (step.kind == STEP_WARP_BARRIER)
        step.from[2] = read_operand(decoder, TYPE_u32);
    else if (!accept(&decoder->lexer, "0"))
        unknown_ptx(decoder->statement);
    emit(decoder, step);
}

/* vote.sync.MODE to, predicate, members */
static void decode_vote(Decoder *decoder, Mnemonic *mnemonic) {
    enum { BALLOT, ANY, ALL };
    int mode = TAKE_ONE_OF(mnemonic, "ballot", "any", "all");
    require_modifiers(decoder, mnemonic, "sync");
    Operand to = read_operand(decoder, TYPE_u32), votes = next_operand(decoder, TYPE_pred);
    Operand ballot = mode == BALLOT ? to : temporary(decoder, false);
    if (mode == ALL)
        votes = COMPUTED(decoder, "not_pred", votes);
    Operand members = next_operand(decoder, TYPE_u32);
    emit(decoder, (Step){.kind = STEP_BALLOT, .to = ballot, .from = {votes, {0}, members}});
    if (mode != BALLOT)
        COMPUTE(decoder, mode == ANY ? "setp_ne_u32" : "setp_eq_u32", to, ballot,
                constant(decoder, 0, false));
}

static void read_fragment(Decoder *decoder, Operand *registers, uint32_t count, Type type) {
    Operand values[MAX_VECTOR];
    if (read_values(decoder, type, values) != count)
        unknown_ptx(decoder->statement);
    memcpy(registers, values, count * sizeof *values);
    accept(&decoder->lexer, ",");
}

static void decode_multiply(Decoder *decoder, Mnemonic *mnemonic) {
    Fragments *fragments = NEW(&decoder->module->arena, Fragments);
    Type type = mnemonic->types[1];
    fragments->is_bf16 = type == TYPE_bf16;
    if (mnemonic->types[0] != TYPE_f32 || (type != TYPE_bf16 && type != TYPE_tf32))
        unknown_ptx(decoder->statement);
    require_modifiers(decoder, mnemonic, "sync aligned row col");
    require_modifiers(decoder, mnemonic, fragments->is_bf16 ? "m16n8k16" : "m16n8k8");
    read_fragment(decoder, fragments->d, 4, TYPE_f32);
    read_fragment(decoder, fragments->a, 4, TYPE_u32);
    read_fragment(decoder, fragments->b, 2, TYPE_u32);
    read_fragment(decoder, fragments->c, 4, TYPE_f32);
    emit(decoder, (Step){.kind = STEP_MULTIPLY, .fragments = fragments});
}

static void decode_load_matrices(Decoder *decoder, Mnemonic *mnemonic) {
    Transfer *transfer = new_transfer(decoder, mnemonic);
    require_modifiers(decoder, mnemonic, "sync aligned m8n8");
    transfer->count = 1U << (1 + TAKE_ONE_OF(mnemonic, "x2", "x4"));
    take_modifier(mnemonic, "x1");
    Step step = {.kind = STEP_LOAD_MATRICES,
                 .detail = take_modifier(mnemonic, "trans"),
                 .transfer = transfer};
    read_fragment(decoder, transfer->values, transfer->count, TYPE_u32);
    step.from[0] = read_address(decoder, transfer);
    emit(decoder, step);
}

/* cp.async.ca.shared.global [to], [from], bytes ["," bytes that are read] */
static void decode_start_copy(Decoder *decoder, Mnemonic *mnemonic) {
    Transfer *transfer = new_transfer(decoder, mnemonic), source = {0};
    require_modifiers(decoder, mnemonic, "global");
    TAKE_ONE_OF(mnemonic, "L2::64B", "L2::128B", "L2::256B");
    Step step = {.kind = STEP_START_COPY, .transfer = transfer};
    step.from[0] = read_address(decoder, transfer);
    expect(&decoder->lexer, ",");
    step.from[1] = read_address(decoder, &source);
    step.detail = (int)source.displacement;
    expect(&decoder->lexer, ",");
    transfer->element_bytes = (uint32_t)take_number(&decoder->lexer);
    step.from[2] = token_is(decoder->lexer, ",")
                       ? next_operand(decoder, TYPE_u32)
                       : constant(decoder, transfer->element_bytes, false);
    if (step.from[2].is_predicate)
        unknown_ptx(decoder->statement);
    emit(decoder, step);
}

static void decode_async_copy(Decoder *decoder, Mnemonic *mnemonic) {
    enum { COMMIT, WAIT, WAIT_ALL };
    require_modifiers(decoder, mnemonic, "async");
    int action = TAKE_ONE_OF(mnemonic, "commit_group", "wait_group", "wait_all");
    if (action < 0)
        decode_start_copy(decoder, mnemonic);
    if (action == COMMIT || action == WAIT_ALL)
        emit(decoder, (Step){.kind = STEP_COMMIT_COPIES});
    if (action == WAIT || action == WAIT_ALL)
        emit(decoder, (Step){.kind = STEP_AWAIT_COPIES,
                             .detail = action == WAIT ? (int)take_number(&decoder->lexer) : 0});
}

static bool uses_carry(const Mnemonic *mnemonic) {
    Mnemonic copy = *mnemonic;
    return take_modifier(&copy, "cc") || token_is(copy.opcode, "addc") ||
           token_is(copy.opcode, "subc") || token_is(copy.opcode, "madc");
}

void decode_instruction(Decoder *decoder, Token token) {
    Mnemonic mnemonic = split_mnemonic(decoder, token);
    Token opcode = mnemonic.opcode;
    if (token_is(opcode, "bar") || token_is(opcode, "barrier"))
        decode_barrier(decoder, &mnemonic);
    else if (token_is(opcode, "cp"))
        decode_async_copy(decoder, &mnemonic);
    else if (!mnemonic.type_count)
        unknown_ptx(decoder->statement);
    else if (token_is(opcode, "ld"))
        decode_load(decoder, &mnemonic);
    else if (token_is(opcode, "st"))
        decode_store(decoder, &mnemonic);
    else if (token_is(opcode, "atom"))
        decode_atomic(decoder, &mnemonic);
    else if (token_is(opcode, "shfl"))
        decode_shuffle(decoder, &mnemonic);
    else if (token_is(opcode, "vote"))
        decode_vote(decoder, &mnemonic);
    else if (token_is(opcode, "mma"))
        decode_multiply(decoder, &mnemonic);
    else if (token_is(opcode, "ldmatrix"))
        decode_load_matrices(decoder, &mnemonic);
    else if (token_is(opcode, "mov"))
        decode_move(decoder, mnemonic.types[0]);
    else if (token_is(opcode, "cvta"))
        decode_address_conversion(decoder, &mnemonic);
    else if (token_is(opcode, "bfi"))
        decode_bit_insert(decoder, mnemonic.types[0]);
    else if (uses_carry(&mnemonic))
        decode_with_carry(decoder, &mnemonic);
    else
        decode_arithmetic(decoder, &mnemonic);
    if (mnemonic.modifier_count)
        unknown_ptx(decoder->statement);
}
