"""`python -m mlower check` and `check_devices`: each kind of fault, its edit, and the command."""

import re
import sys
import textwrap
import threading

import mlower
import pytest
import torch
from device_checks import check, edited
from support import ROOT, attempt

START = """\
import copy, numpy as np, torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
device = torch.device("cuda")
"""
CONFLICT, LOOSE = "error[device-conflict]", "warning[unregistered-module]"
MIXED = "error[mixed-optimizer-groups]"


def net(made, *forward):
    """A module with `self.fc` and what `made` adds, called twice."""
    lines = ["class Net(nn.Module):", "    def __init__(self):", "        super().__init__()"]
    lines += ["        self.fc = nn.Linear(4, 4)", f"        {made}", "    def forward(self, x):"]
    lines += [f"        {line}" for line in forward]
    lines += ["model = Net().to(device)", "for _ in range(2):"]
    return "\n".join([*lines, "    F.mse_loss(model(g := torch.ones(8, 4).cuda()), g)"])


# name: (program, its diagnostics, words that they hold). `# stops` marks the line of an error, and
# `# cause` one that is cited. Where the help spells out an edit, that must make the program sound.
FAULTS = {
    "layers_in_a_list": (net(
        "self.blocks = [nn.Linear(4, 4), nn.LayerNorm(4)]  # cause",
        "for block in self.blocks:", "    x = block(x)  # stops", "return x"),
        [CONFLICT, LOOSE], "nn.ModuleList"),
    "unused_layers_in_a_dictionary": (net("self.heads = {'a': nn.Linear(4, 4)}  # cause", "return x"),
        [LOOSE], "nn.ModuleDict"),
    "parameters_in_a_list": (net(
        "self.gains = [nn.Parameter(torch.ones(4)) for _ in range(2)]  # cause",
        "x = x * self.gains[0]  # stops", "return x * self.gains[1]"), [CONFLICT], "nn.ParameterList"),
    "attribute": (net("self.mean = torch.ones(4)  # cause", "return x - self.mean  # stops"),
        [CONFLICT], "register_buffer"),
    "attribute_set_in_forward": (net(
        "pass", "self.h = torch.ones(4)  # cause", "return x + self.h  # stops"), [CONFLICT], "device=x.device"),
    "layer_made_in_forward": (net("pass", "return nn.Linear(4, 4)(x)  # stops"), [CONFLICT], ".to(x.device)"),
    "old_constructor": (net("pass", "return torch.FloatTensor(self.fc(x))  # stops"), [CONFLICT], ".float()"),
    "two_faults": (net(
        "pass", "a = torch.arange(4.0)  # cause", "x = x + a  # stops", "x = x * a.exp()",
        "b = torch.Tensor(np.eye(4))  # cause", "return x @ b  # stops"), [CONFLICT] * 2, "`b`"),
    "what_follows_a_fault_is_none": ("""
        x = torch.ones(4)  # cause
        def run(x, model):
            mask = torch.ones(4, device=x.device)
            return model(x) * mask + torch.zeros_like(x)  # stops
        run(x, nn.Linear(4, 4).cuda())
        """, [CONFLICT], "x = x.to(device)"),
    "batches_from_a_helper": ("""
        data = torch.ones(9, 4)  # cause
        def batch():
            return torch.stack([data[0], data[1]])
        model = nn.Linear(4, 4).cuda()
        x, later = batch(), batch()
        model(x)  # stops
        model(later)
        """, [CONFLICT], "or add `x = x.to(device)`"),
    "made_inside_a_library": ("""
        x = torch.ones(1, 2, 4)  # cause
        y = x + torch.ones(4)
        nn.LSTM(4, 4).cuda()(y)  # stops
        """, [CONFLICT], "help: add `y = y.to(device)`"),
    "two_models_of_one_class": ("""
        def make():
            return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
        first = make().cuda()
        second = copy.deepcopy(first).cpu()  # cause
        x = first(torch.ones(2, 4, device=0))
        second[0](x)  # stops
        second[1](x)
        """, [CONFLICT], "move the module back"),
    "head_replaced_after_the_move": ("""
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).to(device)
        model[1] = nn.Linear(4, 2)  # cause
        model(torch.ones(4, device=device))  # stops
        """, [CONFLICT], "`model[1].bias`"),
    "two_faults_under_one_call": ("""
        model = nn.Sequential(nn.Linear(4, 4).cuda())
        model.append(nn.Linear(4, 2))  # cause
        x = torch.ones(4)  # cause
        model(x)  # stops
        """, [CONFLICT] * 2, "`x`"),
    "data_parallel": ("""
        model = nn.Linear(4, 4)  # cause
        nn.DataParallel(model)(torch.ones(2, 4)).sum().backward()  # stops
        """, [CONFLICT], "nn.DataParallel(model).to(device)"),
    "result_dropped": ("""
        x = torch.ones(4)  # cause
        x.to(device)
        nn.Linear(4, 4).cuda()(x)  # stops
        """, [CONFLICT], "x = x.to(device)"),
    "two_gpus": ("""
        first = nn.Linear(4, 4).to("cuda:0")  # cause
        second = nn.Linear(4, 4).to("cuda:1")  # cause
        h = first(torch.ones(4, device=0))
        second(h) + h  # stops
        """, [CONFLICT], 'h = h.to("cuda:1")'),
    "to_numpy": ("""
        y = torch.ones(3, device=device, requires_grad=True)  # cause
        for _ in range(2):
            (y * 2).numpy()  # stops
        np.asarray(y.sum().detach())  # stops
        """, [CONFLICT] * 2, ".detach().cpu().numpy()"),
    "lengths": ("""
        lengths = torch.tensor([2, 1]).to(device)  # cause
        nn.utils.rnn.pack_padded_sequence(torch.ones(2, 2, 3).cuda(), lengths)  # stops
        """, [CONFLICT], "lengths.cpu()"),
    "generator": ("""
        generator = torch.Generator()  # cause
        torch.randn(3, device=device, generator=generator)  # stops
        """, [CONFLICT], "torch.Generator(device=device)"),
    "shuffling_under_a_default_device": ("""
        torch.set_default_device(device)
        list(DataLoader(torch.ones(4), shuffle=True))  # stops
        """, [CONFLICT], "generator=torch.Generator(device=device)"),
    "pinning_a_gpu_tensor": ("""
        data = TensorDataset(torch.ones(4, device=device))  # cause
        list(DataLoader(data, pin_memory=True))  # stops
        """, [CONFLICT], "pin_memory"),
    "a_gpu_in_a_worker": ("""
        data = TensorDataset(torch.ones(4, device=device))  # cause
        for (x,) in DataLoader(data, 2, num_workers=1):  # stops
            x + data.tensors[0][:2]
        """, [CONFLICT], "num_workers=0"),
    "a_gpu_in_a_worker_for_a_moment": ("""
        def collate(rows):
            return torch.stack(rows).to(device).exp().cpu()  # cause
        for x in DataLoader(torch.ones(4), 2, num_workers=1, collate_fn=collate):  # stops
            x + 1
        """, [CONFLICT], "num_workers=0"),
    "generator_states_loaded_onto_a_gpu": ("""
        torch.save([torch.get_rng_state(), torch.cuda.get_rng_state()], "states.pt")
        host, gpu = torch.load("states.pt", map_location=device)  # cause
        torch.set_rng_state(host)  # stops
        torch.cuda.set_rng_state(gpu)  # stops
        """, [CONFLICT, CONFLICT], "a generator needs its state on cpu"),
    "split_points_on_a_gpu": ("""
        ends = torch.tensor([1, 2], device=device)  # cause
        torch.ones(4, device=device).tensor_split(ends)  # stops
        """, [CONFLICT], "`ends.cpu()`"),
    "state_made_before_the_move": ("""
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        optimizer = torch.optim.Adagrad(model.parameters())  # cause
        model.to(device)  # cause
        while True:
            model(torch.ones(4, device=device)).sum().backward()
            optimizer.step()  # stops
        """, [CONFLICT], "move the model first"),
    "fused_beside_default": ("""
        first, second = nn.Linear(4, 4).cuda(), nn.Linear(4, 4).cuda()
        a = torch.optim.AdamW(first.parameters(), fused=True)  # cause
        b = torch.optim.AdamW(second.parameters())  # stops
        for _ in range(2):
            a.step(), b.step()
        """, [MIXED], "fused=True"),
    "fused_beside_foreach": ("""
        w, b = nn.Linear(4, 4).parameters()
        groups = [{"params": w, "fused": True}, {"params": b, "foreach": True}]
        optimizer = torch.optim.Adam(groups)  # stops
        optimizer.step()
        """, [MIXED], "group 1 of `Adam` is foreach"),
}  # fmt: skip


@pytest.mark.parametrize("name", FAULTS)
def test_fault(name, tmp_path):
    program, codes, words = FAULTS[name]
    text = START + textwrap.dedent(program)
    run = check(text, tmp_path)
    assert (run.codes, run.status) == (codes, int(codes != [LOOSE])), run.err
    assert words in run.err and "Traceback" not in run.err, run.err
    for number, line in enumerate(text.splitlines(), 1):
        if mark := re.search("# (stops|cause)$", line):
            kind = "error" if mark[1] == "stops" else ""
            assert re.search(rf"^train\.py:{number}:\d+: {kind}", run.err, re.MULTILINE), run.err
    if re.search("help: (replace|add) `", run.err):
        mended = check(edited(text, run.err), tmp_path)
        assert (mended.status, mended.codes) == (0, []), run.err + mended.err


SOUND = {
    "moved_by_hand_afterwards": net("self.extra = [nn.Linear(4, 4)]", "return x") + "\nmodel.extra[0].cuda()",
    "one_optimizer_after_another": """
        model = nn.Linear(4, 4).cuda()
        first, second = (torch.optim.Adam(model.parameters(), fused=f) for f in (True, False))
        first.step(), second.step()
        """,
    "copies_and_files": """
        import io, pickle
        g = torch.ones(2, device=1)
        copies = [copy.deepcopy(g), pickle.loads(pickle.dumps(g)), g.data, g.new(2), g.new_tensor([1])]
        assert {str(each.device) for each in copies} == {"cuda:1"}
        torch.save(g, file := io.BytesIO())
        for where, expected in [("cpu", -1), (device, 0), (lambda s, _: s, -1), ({"cuda:1": "cuda:0"}, 0)]:
            assert torch.load(io.BytesIO(file.getvalue()), where).get_device() == expected
        assert torch.tensor([g[0], g[1]]).is_cpu and g.type(torch.LongTensor).is_cpu
        assert g.type() == "torch.cuda.FloatTensor" and f"{g}" == "tensor([1., 1.], device='cuda:1')"
        array = np.ones(2)
        torch.as_tensor(array, device=device).zero_()
        assert array.all()
        """,
    "ways_to_make_a_layer": """
        with torch.device("meta"):
            late = nn.Linear(4, 4)
        with torch.device("cuda"):
            direct = nn.Linear(4, 4)
        lazy = nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d()).cuda()
        nn.Sequential(late.to_empty(device=device), direct, lazy)(torch.ones(2, 4).cuda())
        torch.set_default_tensor_type(torch.cuda.FloatTensor)
        assert torch.Tensor(2).is_cuda and torch.ones(2).is_cuda and torch.FloatTensor(2).is_cpu
        """,
    "gradients_cross_back": """
        w = torch.ones(3, requires_grad=True)
        h = w * 2
        h.register_hook(lambda gradient: gradient * torch.ones(3))
        h.cuda().sum().backward()
        assert w.grad.numpy().tolist() == [2, 2, 2]
        """,
    "two_gpus_under_one_optimizer": """
        first, second = nn.Linear(4, 4).cuda(0), nn.Linear(4, 4).cuda(1)
        both = nn.ModuleList([first, second])
        second(first(torch.ones(4).cuda()).cuda(1)).sum().backward()
        nn.utils.clip_grad_norm_(both.parameters(), 0.1)
        torch.optim.Adam(both.parameters(), capturable=True).step()
        """,
    "half_precision_under_autocast": """
        with torch.autocast("cuda", torch.bfloat16):
            nn.Linear(4, 4).cuda().bfloat16()(torch.ones(4).cuda())
        """,
    "streams_and_threads": """
        from concurrent.futures import ThreadPoolExecutor
        with torch.cuda.device(1), torch.cuda.stream(stream := torch.cuda.Stream()):
            x = torch.ones(2).pin_memory().cuda(non_blocking=True)
        x.record_stream(stream)
        assert x.get_device() == 1 and torch.cuda.current_device() == 0
        assert ThreadPoolExecutor().submit(lambda: x.to(device).is_cuda).result()
        torch.cuda.set_rng_state_all(torch.cuda.get_rng_state_all())
        print(torch.cuda.get_device_name(), torch.cuda.memory_summary(), torch.cuda.max_memory_allocated())
        """,
}  # fmt: skip


@pytest.mark.parametrize("name", SOUND)
def test_sound(name, tmp_path):
    run = check(START + textwrap.dedent(SOUND[name]), tmp_path)
    assert (run.status, run.codes) == (0, []), run.err


ENDLESS = """
import sys
print(__name__, sys.argv)
models = [nn.Linear(4, 4).cuda() for _ in range(2)]
optimizers = [torch.optim.SGD(model.parameters()) for model in models]
while True:
    for model, optimizer in zip(models, optimizers):
        model(torch.ones(4).cuda()).sum().backward()
        optimizer.step()
        print("stepped")
"""


@pytest.mark.parametrize(("options", "steps"), [((), 2), (("--steps", "1"), 1)])
def test_each_optimizer_takes_its_steps(options, steps, tmp_path):
    run = check(START + ENDLESS, tmp_path, *options, arguments=["--steps", "9"])
    assert run.status == 0 and run.out.count("stepped") == 2 * steps
    assert "__main__" in run.out and "'--steps', '9']" in run.out


def test_a_program_that_fails_is_not_called_sound(tmp_path):
    run = check(START + "torch.ones(2).cuda() + torch.ones(3).cuda()", tmp_path)
    assert run.status == 1 and "before the program failed" in run.err
    assert re.findall(r'File ".*/(.*)"', run.err)[0] == "train.py" and "devices/" not in run.err
    assert check("raise SystemExit(3)", tmp_path).status == 3


def test_a_missing_script():
    done = attempt(
        "env",
        f"PYTHONPATH={ROOT}/frontend/python",
        sys.executable,
        "-m",
        "mlower",
        "check",
        "absent.py",
    )
    assert done.returncode == 2 and "there is no file 'absent.py'" in done.stderr


def test_the_readme_shows_what_the_command_prints(tmp_path):
    shown = re.search(
        r"\$ .*python -m mlower check train.py\n(.*?)```",
        (ROOT / "README.md").read_text(),
        re.DOTALL,
    )
    assert check((ROOT / "examples/mistakes/train.py").read_text(), tmp_path).err == shown[1]


def test_the_context_manager_raises_on_leaving_and_restores_pytorch():
    def state():
        owners = (torch, torch.cuda, torch._C, torch.Tensor, torch.nn.Module, threading.Thread)
        functions = [{k: v for k, v in vars(o).items() if callable(v)} for o in owners]
        return functions, torch.get_default_device(), torch.cuda.is_initialized()

    before = state()
    with (
        pytest.raises(mlower.DeviceError, match="device-conflict") as caught,
        mlower.check_devices(),
    ):
        total = (torch.ones(3).cuda() + torch.ones(3)).tolist()
        torch.set_default_device("cuda")
    assert total == [2, 2, 2] and isinstance(caught.value, mlower.Error)
    (diagnostic,) = caught.value.diagnostics
    assert (diagnostic.code, diagnostic.site.file) == ("device-conflict", __file__)
    assert state() == before


def test_the_context_manager_only_warns_of_a_warning():
    holder = torch.nn.Module()
    holder.layers = [torch.nn.Linear(2, 2)]
    with pytest.warns(match="unregistered-module"), mlower.check_devices():
        holder.cuda()
