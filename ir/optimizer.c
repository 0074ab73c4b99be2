#include "ir/optimizer.h"

static const char *const hyper_names[HYPER_COUNT] = {
    [HYPER_LR] = "lr",
    [HYPER_WEIGHT_DECAY] = "weight_decay",
    [HYPER_MAXIMIZE] = "maximize",
    [HYPER_MOMENTUM] = "momentum",
    [HYPER_DAMPENING] = "dampening",
    [HYPER_NESTEROV] = "nesterov",
    [HYPER_BETA1] = "beta1",
    [HYPER_BETA2] = "beta2",
    [HYPER_EPS] = "eps",
    [HYPER_AMSGRAD] = "amsgrad",
    [HYPER_DECOUPLED_WEIGHT_DECAY] = "decoupled_weight_decay",
    [HYPER_ALPHA] = "alpha",
    [HYPER_CENTERED] = "centered",
    [HYPER_LR_DECAY] = "lr_decay",
    [HYPER_INITIAL_ACCUMULATOR_VALUE] = "initial_accumulator_value",
    [HYPER_RHO] = "rho",
    [HYPER_MOMENTUM_DECAY] = "momentum_decay",
};

#define DEFAULT(hyper, number) [HYPER_##hyper] = {true, number}
#define COMMON(lr, decay) DEFAULT(LR, lr), DEFAULT(WEIGHT_DECAY, decay), DEFAULT(MAXIMIZE, 0)
#define MOMENTS DEFAULT(BETA1, 0.9), DEFAULT(BETA2, 0.999), DEFAULT(EPS, 1e-8)
#define MAY_DECOUPLE DEFAULT(DECOUPLED_WEIGHT_DECAY, 0)

static const struct {
    const char *name;
    struct {
        bool exists;
        double value;
    } defaults[HYPER_COUNT];
} optimizers[OPTIMIZER_COUNT] = {
    [OPTIMIZER_SGD] = {"SGD",
                       {COMMON(1e-3, 0), DEFAULT(MOMENTUM, 0), DEFAULT(DAMPENING, 0),
                        DEFAULT(NESTEROV, 0)}},
    [OPTIMIZER_ADAM] = {"Adam", {COMMON(1e-3, 0), MOMENTS, DEFAULT(AMSGRAD, 0), MAY_DECOUPLE}},
    [OPTIMIZER_ADAMW] = {"AdamW", {COMMON(1e-3, 1e-2), MOMENTS, DEFAULT(AMSGRAD, 0)}},
    [OPTIMIZER_RMSPROP] = {"RMSprop",
                           {COMMON(1e-2, 0), DEFAULT(ALPHA, 0.99), DEFAULT(EPS, 1e-8),
                            DEFAULT(MOMENTUM, 0), DEFAULT(CENTERED, 0)}},
    [OPTIMIZER_ADAGRAD] = {"Adagrad",
                           {COMMON(1e-2, 0), DEFAULT(LR_DECAY, 0),
                            DEFAULT(INITIAL_ACCUMULATOR_VALUE, 0), DEFAULT(EPS, 1e-10)}},
    [OPTIMIZER_ADADELTA] = {"Adadelta", {COMMON(1, 0), DEFAULT(RHO, 0.9), DEFAULT(EPS, 1e-6)}},
    [OPTIMIZER_ADAMAX] = {"Adamax", {COMMON(2e-3, 0), MOMENTS}},
    [OPTIMIZER_NADAM] = {"NAdam",
                         {COMMON(2e-3, 0), MOMENTS, DEFAULT(MOMENTUM_DECAY, 4e-3), MAY_DECOUPLE}},
    [OPTIMIZER_RADAM] = {"RAdam", {COMMON(1e-3, 0), MOMENTS, MAY_DECOUPLE}},
};

const char *optimizer_name(OptimizerKind kind) {
    return optimizers[kind].name;
}

const char *hyper_name(Hyper hyper) {
    return hyper_names[hyper];
}

bool optimizer_default(OptimizerKind kind, Hyper hyper, double *value) {
    *value = optimizers[kind].defaults[hyper].value;
    return optimizers[kind].defaults[hyper].exists;
}

/* Without momentum there is no buffer for it, and dampening needs one that does not change. */
Hyper momentum_of(const OptimizerGroup *group) {
    if (optimizers[group->kind].defaults[HYPER_BETA1].exists)
        return HYPER_BETA1;
    bool has_one = group->hyper[HYPER_MOMENTUM] != 0 && group->hyper[HYPER_DAMPENING] == 0;
    return has_one ? HYPER_MOMENTUM : HYPER_COUNT;
}
