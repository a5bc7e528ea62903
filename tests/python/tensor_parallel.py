"""Tensor parallelism by PyTorch's plans and by transformers', which sharded.py runs on its ranks.

Each case is compared with the unpatched model under the same plan, and with one process.
"""

import collections
import copy
import functools
import inspect
import tempfile
import warnings

import support
import tilemlp
import torch
import torch.distributed as dist
import wrappers
from support import DEVICE, HIDDEN, UNITS
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor import parallel as tp
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

TOKENS = 24


class Collectives(TorchDispatchMode):
    """Counts them beneath DTensor, by kind."""

    def __init__(self):
        super().__init__()
        self.counts = collections.Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        name = func.__name__.replace("_", "")
        for kind in ("allreduce", "allgather", "reducescatter"):
            self.counts[kind] += "c10d" in func.namespace and kind in name
        return func(*args, **kwargs or {})


@functools.cache
def mesh_of(slices):
    shape = (dist.get_world_size() // slices, slices)
    return init_device_mesh(DEVICE, shape, mesh_dim_names=("data", "tensor"))


class Biased(nn.Module):
    def __init__(self, units):
        super().__init__()
        self.up, self.down = nn.Linear(HIDDEN, units), nn.Linear(units, HIDDEN)

    def forward(self, x):
        return self.down(nn.functional.gelu(self.up(x), approximate="tanh"))


def gated(units):
    mlp = support.Gated()
    mlp.gate, mlp.up = (nn.Linear(HIDDEN, units, bias=False) for _ in range(2))
    mlp.down = nn.Linear(units, HIDDEN, bias=False)
    return mlp


class Stack(nn.Module):
    def __init__(self, mlps, checkpointed):
        super().__init__()
        self.mlps, self.checkpointed = nn.ModuleList(mlps), checkpointed
        self.call = lambda mlp, x: mlp(x)

    def forward(self, x):
        for mlp in self.mlps:
            y = checkpoint(mlp, x, use_reentrant=False) if self.checkpointed else self.call(mlp, x)
            x = x + (y.to_local() if isinstance(y, DTensor) else y)
        return x


def plan_for(mlp, style):
    sequence = style.startswith("sequence")
    column = {"input_layouts": Shard(1)} if style == "sequence" else {}
    row = {"output_layouts": Shard(1)} if sequence else {}
    if style == "dtensors":
        column = row = {"use_local_output": False}
    if style == "gathering":
        column, row = {"output_layouts": Replicate()}, {"input_layouts": Replicate()}
    plan = {name: tp.ColwiseParallel(**column) for name in ("gate", "up") if hasattr(mlp, name)}
    return plan | {"down": tp.RowwiseParallel(**row)}


def parallelize(model, mesh, style):
    for mlp in model.mlps:
        if style.startswith("sequence-prepared"):  # as torchtitan does
            layouts = {"input_layouts": Shard(1), "desired_input_layouts": Replicate()}
            tp.parallelize_module(mlp, mesh["tensor"], tp.PrepareModuleInput(**layouts))
        tp.parallelize_module(mlp, mesh["tensor"], plan_for(mlp, style))
    if mesh["data"].size() > 1:
        for unit in (*model.mlps, model):
            fully_shard(unit, mesh=mesh["data"])


def counted_step(model, loss, read=wrappers.whole):
    """The gradients, their placements, and the collectives that it took."""
    with Collectives() as collectives:
        value = loss()
        value.backward()
    grads = support.gradients(model)
    placements = {name: getattr(grad, "placements", None) for name, grad in grads.items()}
    results = {name: read(grad) for name, grad in grads.items()}
    return results | {"loss": value.detach()}, placements, +collectives.counts


def compare(ours, theirs, spared):
    """Gate and up each sum their gradient of x over the ranks, and we sum both at once."""
    support.assert_same(ours[0], theirs[0])
    assert ours[1] == theirs[1]
    assert ours[2]
    assert ours[2] + collections.Counter(spared) == theirs[2], (ours[2], theirs[2])


def by_pytorch(slices, style, make=gated, checkpointed=False, late=False, compiled=False):
    mesh, path = mesh_of(slices), "untiled" if style == "gathering" else "generated"
    alone = Stack([make(slices * UNITS) for _ in range(2)], checkpointed).to(DEVICE)
    model, plain = copy.deepcopy(alone), copy.deepcopy(alone)
    report = None if late else tilemlp.patch(model, rows=8)
    for one in (model, plain):
        parallelize(one, mesh, style)
    report = report or tilemlp.patch(model, rows=8)
    batches = support.tokens(mesh["data"].size(), 2, TOKENS).requires_grad_()
    part = slice(None)
    if style.startswith("sequence"):
        start = mesh["tensor"].get_local_rank() * TOKENS // slices
        part = slice(start, start + TOKENS // slices)

    def own(tensor):
        return tensor[mesh["data"].get_local_rank(), :, part]

    def run(one):
        x = own(batches).detach().clone().requires_grad_()
        results, *rest = counted_step(one, lambda: one(x).square().sum())
        return results | {"dx": x.grad}, *rest

    ours, theirs = run(model), run(plain)
    if compiled:
        graphs = []
        model.call = torch.compile(model.call, backend=counting_backend(graphs), fullgraph=True)
        x = own(batches).detach().clone().requires_grad_()
        model(x).square().sum().backward()
        grads = {name: wrappers.whole(grad) for name, grad in support.gradients(model).items()}
        support.assert_same(ours[0] | grads | {"dx": x.grad}, theirs[0])
        assert len(graphs) == 1

    spared = {}
    if make is gated and style in ("plain", "dtensors"):
        spared = {"allreduce": 2}
    elif make is gated and style == "sequence":
        spared = {"allgather": 2, "reducescatter": 2}
    compare(ours, theirs, spared)
    alone(batches).square().sum().backward()
    exact = {name: grad / len(batches) for name, grad in support.gradients(alone).items()}
    support.assert_same(ours[0], ours[0] | exact | {"dx": own(batches.grad)})
    assert support.paths_taken(report) == {path}, report
    assert not late or len(report.generated) == 2


def counting_backend(graphs):
    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    return backend


def local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def load(kind, folder, options):
    """transformers 5.17 applies either its tp_plan or FSDP2, and leaves the other to its user."""
    from transformers.distributed import DistributedConfig

    config = DistributedConfig(**options)
    takes_a_mesh = "device_mesh" in inspect.signature(kind.prepare_distribute_model).parameters
    if config.fsdp_size == 1 or not takes_a_mesh:
        return kind.from_pretrained(folder, distributed_config=config)
    mesh = mesh_of(config.tp_size)
    model = kind.from_pretrained(folder, distributed_config=config, device_mesh=mesh["tensor"])
    for unit in (*model.model.layers, model):
        fully_shard(unit, mesh=mesh["data"])
    return model


def by_transformers(slices, family="Llama", packed=False):
    import transformers

    sizes = {"hidden_size": HIDDEN, "intermediate_size": slices * UNITS, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 4, "vocab_size": 32}
    config = getattr(transformers, f"{family}Config")(**sizes, pad_token_id=0, eos_token_id=1)
    alone = transformers.AutoModelForCausalLM.from_config(config)
    options = {"tp_size": slices, "fsdp_size": dist.get_world_size() // slices}
    if packed:
        styles = {"gate_up_proj": "packed_colwise", "down_proj": "rowwise"}
        options["tp_plan"] = {f"model.layers.*.mlp.{name}": one for name, one in styles.items()}
    with tempfile.TemporaryDirectory() as folder:
        alone.config.save_pretrained(folder)
        torch.save(alone.state_dict(), f"{folder}/pytorch_model.bin")
        model, plain = (load(type(alone), folder, options) for _ in range(2))
    report = tilemlp.patch(model, rows=8)
    ids = torch.randint(32, (2, TOKENS)).to(DEVICE)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "tilemlp")
        ours, theirs = (
            counted_step(one.train(), lambda one=one: one(ids, labels=ids).loss, local)
            for one in (model, plain)
        )
        with torch.no_grad():
            logits = [{"y": one(ids).logits} for one in (model, plain)]
    support.assert_same(*logits)
    compare(ours, theirs, {} if packed else {"allreduce": 2})
    support.assert_same(ours[0], ours[0] | {"loss": alone.to(DEVICE)(ids, labels=ids).loss})
    assert (len(report.generated), support.paths_taken(report)) == (2, {"generated"}), report


def case(function, *args, **options):
    return functools.partial(function, *args, **options)


STYLES = ("plain", "sequence", "sequence-prepared")
ALL = {f"tensor-{style}": case(by_pytorch, 2, style) for style in (*STYLES, "dtensors")} | {
    "tensor-gathering": case(by_pytorch, 2, "gathering"),
    "tensor-biases": case(by_pytorch, 2, "plain", Biased, late=True),
    "tensor-biases-sequence": case(by_pytorch, 2, "sequence", Biased),
    "tensor-checkpoint": case(by_pytorch, 2, "sequence-prepared", checkpointed=True),
    "tensor-compiled": case(by_pytorch, 2, "sequence-prepared", compiled=True),
    "tensor-transformers": case(by_transformers, 2),
    "tensor-transformers-packed": case(by_transformers, 2, "Phi3", packed=True),
    "four-plain": case(by_pytorch, 4, "plain"),
    "four-biases-sequence": case(by_pytorch, 4, "sequence", Biased),
    "four-fsdp2": case(by_pytorch, 2, "plain", late=True),
    "four-fsdp2-sequence": case(by_pytorch, 2, "sequence-prepared", checkpointed=True),
    "four-transformers": case(by_transformers, 4),
    "four-transformers-fsdp2": case(by_transformers, 2),
}
