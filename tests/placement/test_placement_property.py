"""The solver against the rules themselves, on random programs small enough to search."""

import itertools
import math
import random
from dataclasses import dataclass, field

import pytest
from text_ir import as_list, read_values, run_passes

HOME = "cuda:0"
ELEMENTWISE = ("add", "exp")


@dataclass(eq=False)
class Node:
    op: str
    shape: list
    args: list = field(default_factory=list)
    pin: str | None = None
    is_bound: bool = False  # some pin or parameter lies behind it
    has_gradient: bool = False


def random_program(seed, devices, length):
    """Nodes in order. The last is the loss, and needs all the others."""
    rng, nodes = random.Random(seed), []

    def add(op, shape, args=(), pin=None):
        is_bound = pin is not None or any(arg.is_bound for arg in args)
        flows = op == "load" or (op != "detach" and any(arg.has_gradient for arg in args))
        nodes.append(Node(op, shape, list(args), pin, is_bound, flows))
        return nodes[-1]

    def shaped(x, shape):
        return x if x.shape == shape else add("view", shape, [x])

    def join(x, y):
        if rng.random() < 0.2 and x.shape and y.shape:
            return add("concat", [x.shape[0] + y.shape[0]], [x, y])
        shape = x.shape or y.shape
        return add("add", shape, [shaped(x, shape), shaped(y, shape)])

    def device():
        return rng.choice(devices)

    add("load", [3], pin=device())
    while len(nodes) < length:
        x, y, shape = rng.choice(nodes), rng.choice(nodes), rng.choice([[], [1], [3], [20], [90]])
        match rng.choice(["source", "source", "place", "view", "exp", "detach", "join", "join"]):
            case "source":
                op = rng.choice(["load", "input", "random"])
                add(
                    op,
                    shape,
                    pin=device() if op == "load" or rng.random() < 0.2 * (op == "input") else None,
                )
            case "place":
                add("place", x.shape, [x], device())
            case "view":
                add("view", shape, [x])
            case "join":
                join(x, y)
            case op:
                add(op, x.shape, [x])
    used = {id(arg) for node in nodes for arg in node.args}
    loss = nodes[0]
    for node in [node for node in nodes[1:] if id(node) not in used]:
        loss = join(loss, node)
    add("exp", loss.shape, [loss])
    return nodes


def text_of(nodes, has_gradients=False):
    head, body = [f'program "p" stage=traced home={HOME}', 'group "all" type=SGD'], []
    for i, node in enumerate(nodes):
        kind = f": f32{as_list(node.shape)}"
        text = f"{node.op} {', '.join(f'%{nodes.index(arg)}' for arg in node.args)}"
        if node.op == "load":
            head.append(f'global "n{i}" {kind} kind=parameter device={node.pin} group=0')
        if node.op == "input":
            body.insert(0, f'in "n{i}" {kind}' + (f" pin={node.pin}" if node.pin else ""))
        text += {
            "load": f'"n{i}"',
            "input": f'"n{i}"',
            "random": f"site={i:#x}",
            "place": f' on={node.pin} spelling=".to()"',
            "view": f" strides={as_list([0] * len(node.shape))}",
            "concat": " axis=0",
        }.get(node.op, "")
        body.append(f"%{i} = {text} {kind} @{i + 1}:1")
    loss = f"%{len(nodes) - 1}"
    if has_gradients:
        body += [f"%one = constant 1.0 : f32{as_list(nodes[-1].shape)}"]
        body += [f"%back = backward {loss}, %one"]
        for i in (i for i, node in enumerate(nodes) if node.op == "load"):
            body += [f"%d{i} = gradient %back, %{i}", f'output "d{i}" %d{i}']
    return [*head, "entry train {", *body, f'output "loss" {loss}', "}"]


def scalar_behind(node):
    """The zero-dimensional tensor that `node` is, or broadcasts; else None."""
    if node.op == "view" and not node.args[0].shape:
        return node.args[0]
    return None if node.shape else node


def possible_devices(nodes, devices):
    """Where each node can be with no copy but a pin's or a host scalar's."""
    possible = {}
    for node in nodes:
        allowed = {node.pin} if node.pin else set(devices)
        for arg in node.args:
            scalar = scalar_behind(arg)
            is_host_scalar = scalar is not None and "cpu" in possible[scalar]
            if node.op == "place" or (node.op in ELEMENTWISE and is_host_scalar):
                allowed &= set(devices) if possible[arg] else set()
            else:
                allowed &= possible[arg]
        possible[node] = allowed
    return possible


def assert_keeps_the_rules(nodes, values, inserts):
    """Also that the result computes what the nodes do."""
    pairs, seen = [(nodes[-1], values[-1].args[0], None)], set()
    while pairs:
        node, value, user = pairs.pop()
        if (node, id(value), user) in seen:
            continue
        seen.add((node, id(value), user))
        if value.op == "copy" and (node.op != "place" or value.device != node.pin):
            is_scalar = not node.shape and value.args[0].device == "cpu"
            assert (
                inserts or user.op == "place" or (is_scalar and user.op in ("view", *ELEMENTWISE))
            )
            pairs.append((node, value.args[0], user))
        elif node.op == "place":
            assert value.device == node.pin
            pairs.append((node.args[0], value, node))
        else:
            assert (value.op, value.shape) == (node.op, node.shape)
            assert value.device == (node.pin or value.device)
            assert all(arg.device == value.device for arg in value.args)
            pairs += [(*pair, node) for pair in zip(node.args, value.args, strict=True)]


@pytest.mark.large
@pytest.mark.parametrize("first_seed", [0, 100])
def test_accepts_exactly_what_can_be_placed(first_seed, tmp_path):
    devices, verdicts = ["cpu", HOME, "cuda:1"], []
    for seed in range(first_seed, first_seed + 100):
        nodes = random_program(seed, devices, 3 + seed % 8)
        done = run_passes(text_of(nodes), tmp_path, "devices")
        verdicts.append(bool(possible_devices(nodes, devices)[nodes[-1]]))
        assert (done.returncode == 0) == verdicts[-1], f"seed {seed}: {done.stderr}"
        if verdicts[-1]:
            assert_keeps_the_rules(nodes, read_values(done.stdout), inserts=False)
        else:
            assert "error[device-conflict]" in done.stderr
            done = run_passes(text_of(nodes), tmp_path, "devices", "--transfers", "insert")
            # The copy that a pin or a host scalar gets anyway may be all that is needed.
            has_silent_copy = "scalar=true" in done.stdout or any(n.op == "place" for n in nodes)
            assert "warning[transfer]" in done.stderr or has_silent_copy, f"seed {seed}"
            assert_keeps_the_rules(nodes, read_values(done.stdout), inserts=True)
    assert 20 < sum(verdicts) < 80


def fewest_bytes(nodes, devices):
    """Over all placements. Free values cost nothing, as they are made where they are used."""
    reaches_loss = {nodes[-1]}
    for node in reversed(nodes):
        if node in reaches_loss and node.op != "detach":
            reaches_loss.update(node.args)
    bound = [node for node in nodes if node.is_bound]

    def cost(choice):
        where, copies = dict(zip(bound, choice, strict=True)), set()
        for user in bound:
            for arg in user.args:
                source = scalar_behind(arg) or arg
                if source.is_bound and where[source] != where[user]:
                    copies.add((source, "value"))
                    if source.has_gradient and user.has_gradient and user in reaches_loss:
                        copies.add((source, "gradient"))
        return sum(4 * math.prod(source.shape) for source, _ in copies)

    return min(map(cost, itertools.product(*([n.pin] if n.pin else devices for n in bound))))


def test_inserted_copies_are_the_fewest_bytes(tmp_path):
    devices, compared = ["cuda:1", HOME], 0
    for seed in range(200):
        nodes = random_program(seed, devices, 6 + seed % 5)
        if possible_devices(nodes, devices)[nodes[-1]] or sum(not n.pin for n in nodes) > 13:
            continue
        done = run_passes(
            text_of(nodes, True), tmp_path, "devices,autodiff", "--transfers", "insert"
        )
        copies = [value for value in read_values(done.stdout) if value.op == "copy"]
        moved = sum(4 * math.prod(copy.shape) for copy in copies)
        assert moved == fewest_bytes(nodes, devices), f"seed {seed}"
        compared += 1
    assert compared > 50
