"""Grows a program from templates, a statement at a time. PyTorch decides what is valid."""

import ast
import contextlib
import dataclasses
import random
import re
import warnings
from functools import cache

import torch
from support import MLOWER, run
from torch import nn

from differential.compare import refusal
from differential.latitude import Latitude
from differential.operands import Operands
from differential.program import POINTS, Program, execute, is_real_or_complex, results
from differential.second_opinion import SecondOpinion, needs_second_opinion
from differential.templates import COMMON, TEMPLATES
from differential.varying import VARYING_COMMON, VARYING_TEMPLATES, VaryingOperands

DTYPES: tuple[torch.dtype, ...] = (torch.float32, torch.float64, torch.complex64)
DTYPES += (torch.int64, torch.int32, torch.uint8, torch.bool)
GRADIENT = "grad"
MOST_ELEMENTS, LARGEST = 40_000, 1e4
REFUSALS = (RuntimeError, TypeError, ValueError, IndexError, AssertionError, AttributeError)
REFUSALS += (ZeroDivisionError,)


def base_name(spelling):
    return spelling.rpartition(".")[2].rstrip("_")


@cache
def spellings():
    """By name, all that `mlower ops` lists under torch, F, nn and Tensor, but for nn.init."""
    found = {}
    pattern = r"\b(?!nn\.init)(?:torch|F|nn|Tensor)\.[\w.]+"
    for spelling in re.findall(pattern, run(MLOWER, "ops").stdout):
        found.setdefault(base_name(spelling), []).append(spelling)
    return found


class Spell(ast.NodeTransformer):
    """Turns the call of `OP` into a function, a method, a write in place, or a layer."""

    def __init__(self, spelling, program, rng):
        self.spelling, self.program, self.rng = spelling, program, rng

    def layer(self, kind, call):
        spec = {k.arg: ast.unparse(k.value) for k in call.keywords}
        name = f"layer{len(self.program.layers)}"
        layer = getattr(nn, kind)(**{k: ast.literal_eval(v) for k, v in spec.items()})
        for tensor in layer.state_dict().values():
            if tensor.is_floating_point():
                tensor += 0.3 * torch.rand(tensor.shape)
        self.program.layers[name] = ({"type": kind, **spec}, layer)
        return ast.parse(f"self.{name}", mode="eval").body

    def visit_Call(self, node):
        self.generic_visit(node)
        if not (isinstance(node.func, ast.Name) and node.func.id == "OP"):
            return node
        space, _, name = self.spelling.rpartition(".")
        if not space:
            raise AttributeError(f"mlower has no {name}")
        if space == "nn":
            return self.layer(name, node)
        if name.endswith("_") and self.rng.random() < 0.7:
            node.args[0] = ast.Call(ast.Attribute(node.args[0], "clone"), [], [])
        owner = node.args.pop(0) if space == "Tensor" else ast.parse(space, mode="eval").body
        node.func = ast.Attribute(owner, name)
        return node


def has_nan(tensor):
    """Which of PyTorch's results are NaN, or which part of a complex one is infinite, is chance."""
    return (~tensor.isfinite() if tensor.is_complex() else tensor.isnan()).any()


def fits(tensor, least=1):
    return (
        tensor.dtype in DTYPES and least <= tensor.numel() <= MOST_ELEMENTS and not has_nan(tensor)
    )


def overlaps(tensor):
    places = torch.arange(tensor.untyped_storage().nbytes())
    return places.as_strided(tensor.shape, tensor.stride()).unique().numel() < tensor.numel()


def is_tame(single, exact, shaken):
    """Far from any jump or cancellation, so that a difference is a fault."""
    if not single.shape == exact.shape == shaken.shape:
        return False
    is_exact = exact.isinf() if is_real_or_complex(exact) else torch.ones_like(exact, dtype=bool)
    if any((other != exact)[is_exact].any() for other in (single, shaken)):
        return False
    if not is_real_or_complex(exact):
        return True
    single, exact, shaken = (x[~is_exact] for x in (single, exact, shaken))
    room = 2e-5 * exact.norm() + 2e-6
    is_bounded = (exact.abs() < LARGEST).all()
    return is_bounded and (single - exact).norm() <= room and (shaken - exact).norm() <= 10 * room


def is_extreme(tensor):
    """Whether it holds an infinity, or a number whose products may be subnormal."""
    return (
        tensor.is_floating_point()
        and (tensor.isinf() | (tensor != 0) & (tensor.abs() < 1e-18)).any()
    )


def is_sound(program):
    single = results(program, wide=False)
    if not all(v.isfinite().all() for k, v in single.items() if not k.startswith("output")):
        return False
    exact, shaken = results(program, wide=True), results(program, wide=True, jitter=2e-6)
    others = [single]
    if any(map(is_extreme, [*program.leaves.values(), *single.values()])):
        with Latitude():
            others.append(results(program, wide=False))
    if needs_second_opinion(program):
        with SecondOpinion():
            others.append(results(program, wide=True))
    return all(is_tame(run[k], exact[k], shaken[k]) for run in others for k in exact)


class Generator:
    def __init__(self, seed):
        torch.manual_seed(seed)
        self.rng, self.program = random.Random(seed), Program(f"seed {seed}")
        self.variables, self.reached = {}, set()

    def with_results(self, program, statement):
        """Appends the statement; the tensors that an expression gives get names."""
        *before, last = ast.parse(statement).body
        program.lines += "\n".join(map(ast.unparse, before)).splitlines()
        text, names = ast.unparse(last), [f"v{len(self.variables) + i}" for i in range(3)]
        if not isinstance(last, ast.Expr):
            program.lines += text.splitlines()
            return []
        found = execute(dataclasses.replace(program, lines=[*program.lines, f"found = {text}"]))
        count = 1 if torch.is_tensor(found["found"]) else len(found["found"])
        if not torch.is_tensor(found["found"]) and not 1 < count <= len(names):
            text, count = f"{text}[{self.rng.randrange(count)}]", 1
        program.lines.append(f"{', '.join(names[:count])} = {text}")
        return names[:count]

    def draw(self, name, program):
        operands = Operands(self.rng, program.leaves, self.variables)
        return operands.fill(self.rng.choice(TEMPLATES[name]))

    def operation(self, name, program):
        text = self.draw(name, program)
        spell = Spell(self.rng.choice(spellings().get(name, [name])), program, self.rng)
        return ast.unparse(spell.visit(ast.parse(text)))

    def gradients(self, program):
        """Of some variables, for a parameter or an earlier variable. The loss takes their gradient."""
        scope = execute(program)
        tracked = [k for k in [*program.leaves, *self.variables] if scope[k].requires_grad]
        # mlower refuses to differentiate a gradient for the result of an operation on its way.
        is_first = not any("autograd" in line for line in program.lines)
        inputs = [k for k in tracked if is_first or k in program.leaves]
        x = self.rng.choice([k for k in inputs if not overlaps(scope[k])])
        ys = [k for k in tracked if k in self.variables and k != x and self.rng.random() < 0.7]
        seeds = ", ".join(f"{y}.sin()" for y in ys)
        return f"torch.autograd.grad([{', '.join(ys)}], {x}, [{seeds}], create_graph=True)[0]"

    def attempt(self, name):
        old = self.program
        program = Program(
            old.name, dict(old.leaves), dict(old.layers), list(old.lines), [], old.point
        )
        statement = self.gradients(program) if name == GRADIENT else self.operation(name, program)
        program.outputs = [*self.variables, *self.with_results(program, statement)]
        for sized in program.at_each_point() if re.search("(?i)max_?pool", name) else []:
            with Latitude():
                execute(sized)
        scope = execute(program)
        variables = {k: scope[k].detach() for k in program.outputs}
        # What a write does to a tensor whose elements share memory is not defined.
        is_defined = not any(
            variables[k]._version != v._version
            and re.search(rf"\b{k}\b", statement)
            and overlaps(v)
            for k, v in self.variables.items()
        )
        if is_defined and self.accepts(program, variables):
            self.program, self.variables = program, variables
            self.reached.add(name)
            return True
        return False

    def accepts(self, program, variables):
        return all(map(fits, [*program.leaves.values(), *variables.values()])) and is_sound(program)

    def add(self, name):
        for _ in range(40):
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    if self.attempt(name):
                        return
            except REFUSALS:
                continue

    def finish(self):
        """Most variables that a later line reads are no outputs, so that they can be fused away."""
        lines, whole = self.program.lines, self.program.without_unused()
        self.program.outputs = [
            name
            for name in self.variables
            if sum(bool(re.search(rf"\b{name}\b", line)) for line in lines) == 1
            or name == next(reversed(self.variables))
            or self.rng.random() < 0.25
        ]
        program = self.program.without_unused()
        # Fewer outputs give the gradients other strides, which some of PyTorch's faults depend on.
        if needs_second_opinion(program) and not all(map(is_sound, program.at_each_point())):
            return whole
        return program


class VaryingGenerator(Generator):
    """A statement must hold at every point. Those that mlower refuses by name are set aside."""

    def __init__(self, seed, is_careful=True):
        super().__init__(seed)
        self.is_careful = is_careful
        self.program.point, self.shapes, self.refusals = POINTS[0], {}, []

    def draw(self, name, program):
        operands = VaryingOperands(self.rng, program, self.variables, self.shapes)
        templates = TEMPLATES.get(name, []) + VARYING_TEMPLATES.get(name, [])
        return operands.fill(self.rng.choice(templates))

    def accepts(self, program, variables):
        scopes = [execute(sized) for sized in program.at_each_point()]
        shapes = {name: [scope[name].shape for scope in scopes] for name in variables}
        if not all(map(fits, program.leaves.values())) or not all(
            fits(scope[name], 0) and scope[name].ndim == x.ndim and scope[name].dtype == x.dtype
            for name, x in variables.items()
            for scope in scopes
        ):
            return False
        if self.is_careful and not self.is_usable(program):
            return False
        self.shapes = shapes
        return True

    def is_usable(self, program):
        if not all(map(is_sound, program.at_each_point())):
            return False
        if message := refusal(program):
            self.refusals.append(f"{program.lines[-1]}: {message}")
        return not message


def generate_varying(seed, is_careful=False):
    """A program whose sizes vary, and what mlower refused on the way to it.

    Most are usable as they come, so statements are judged one by one only on a second try.
    """
    generator, names = VaryingGenerator(seed, is_careful), sorted(TEMPLATES | VARYING_TEMPLATES)
    turn, place = divmod(3 * seed, len(names))
    random.Random(turn).shuffle(names)
    plan = (names * 2)[place : place + 3] + generator.rng.choices(VARYING_COMMON.split(), k=2)
    plan += generator.rng.choices(COMMON.split(), k=generator.rng.randint(0, 2))
    generator.rng.shuffle(plan)
    for name in plan + [GRADIENT] * generator.rng.choice([0, 0, 1]):
        generator.add(name)
    with contextlib.suppress(*REFUSALS):
        if is_careful or generator.is_usable(generator.program):
            return generator.finish(), generator.refusals
    return generate_varying(seed, True)


def generate(seed):
    """A program, and the operations in it. Consecutive seeds take all the operations in turn."""
    generator, names = Generator(seed), sorted(TEMPLATES)
    random.Random(seed // seeds_for_one_round()).shuffle(names)
    plan = [names[(4 * (seed % seeds_for_one_round()) + i) % len(names)] for i in range(4)]
    plan += generator.rng.choices(COMMON.split(), k=generator.rng.randint(2, 6))
    generator.rng.shuffle(plan)
    plan += [GRADIENT] * generator.rng.choice([0, 1, 1, 2])
    for name in plan:
        generator.add(name)
    return generator.finish(), generator.reached


def seeds_for_one_round():
    return -(-len(TEMPLATES) // 4)
