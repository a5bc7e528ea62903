"""DDP, FSDP1, FSDP2 and ZeRO-3 behind one interface, for sharded.py."""

import collections
import gc
from functools import partial

import torch
import torch.distributed as dist
from support import DEVICE
from torch import nn

collectives = collections.Counter()


def count_collectives():
    """Before DeepSpeed is imported, which keeps what it finds."""
    kinds = {
        "all_gather": "gather",
        "all_gather_into_tensor": "gather",
        "all_gather_single": "gather",
        "reduce_scatter": "reduce",
        "reduce_scatter_single": "reduce",
        "reduce_scatter_tensor": "reduce",
        "all_reduce": "all-reduce",
    }
    for name, kind in kinds.items():
        if not hasattr(dist, name):  # newer releases have more of them
            continue

        def counted(*args, kind=kind, real=getattr(dist, name), **kwargs):  # noqa: B008
            collectives[kind] += 1
            return real(*args, **kwargs)

        setattr(dist, name, counted)


def device():
    return torch.device("cuda:0" if DEVICE == "cuda" else "cpu")


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def units(model, level):
    """What to shard, innermost first. An MLP that two blocks share cannot belong to either."""
    mlps = list(dict.fromkeys(block.mlp for block in model.blocks))
    if level == "linear":
        return [part for mlp in mlps for part in mlp.modules() if type(part) is nn.Linear]
    if level == "adapter":  # as PEFT's policy for FSDP has it
        parts = [part for mlp in mlps for name, part in mlp.named_modules() if "lora_" in name]
        return [part for part in parts if type(part) is nn.Linear] + list(model.blocks)
    if level == "mlp" or len(mlps) == 1:
        return mlps
    return [[b.norm, b.mlp] if level == "group" else b for b in model.blocks]


class Wrapper:
    shards_linears = False
    dtype = torch.float32  # to compute in

    def wrap(self, model, make_optimizer):
        self.model = self.shard(model)
        self.optimizer = make_optimizer(self.model)

    def backward(self, loss, last):
        loss.backward()
        if last:
            self.optimizer.step()
            self.optimizer.zero_grad()

    def check_released(self, released):
        assert all(released), released

    def check_collectives(self, counted, native, case):
        assert sum(native.values()) > 0
        assert all(one == native for one in counted), (counted, native)


class Ddp(Wrapper):
    def shard(self, model):
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

        wrapped = nn.parallel.DistributedDataParallel(model)
        wrapped.register_comm_hook(None, allreduce_hook)  # the same, where it can be counted
        return wrapped

    def check_released(self, released):
        assert not any(released), released

    def full_parameters(self):
        return dict(self.model.module.named_parameters())


class Fsdp(Wrapper):
    def __init__(self, level, dtype=torch.float32, **options):
        self.dtype = dtype
        self.level, self.options, self.shards_linears = level, options, level == "linear"


class Fsdp1(Fsdp):
    def shard(self, model):
        from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision
        from torch.distributed.fsdp.wrap import CustomPolicy

        chosen = units(model, self.level)
        options = {"device_id": device(), **self.options}
        if self.dtype != torch.float32:
            options["mixed_precision"] = MixedPrecision(self.dtype, torch.float32)
        if model.blocks[0].mlp is model.blocks[1].mlp and not self.shards_linears:
            # A policy would wrap it under only one of its two names.
            shared = FullyShardedDataParallel(chosen[0], **options)
            model.blocks[0].mlp = model.blocks[1].mlp = shared
            return FullyShardedDataParallel(model, **options)
        policy = CustomPolicy(lambda module: module in chosen)
        return FullyShardedDataParallel(model, auto_wrap_policy=policy, **options)

    def check_collectives(self, counted, native, case):
        if self.level == "adapter" and case.checkpoint != "plain":
            # PEFT's replay finds each block's last factor gathered for backward already.
            native = native + collections.Counter(gather=2)
        super().check_collectives(counted, native, case)

    def full_parameters(self):
        with self.model.summon_full_params(self.model, writeback=False):
            return {name: param.clone() for name, param in self.model.named_parameters()}


class Fsdp2(Fsdp):
    def shard(self, model):
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        mesh = dist.DeviceMesh.from_group(dist.group.WORLD, DEVICE)
        for unit in [*units(model, self.level), model]:
            fully_shard(unit, mesh=mesh, mp_policy=MixedPrecisionPolicy(self.dtype, torch.float32))
        return model

    def full_parameters(self):
        return {name: param.full_tensor() for name, param in self.model.named_parameters()}


class Zero3(Wrapper):
    def __init__(self, prefetch, dtype=torch.float32):
        self.prefetch, self.dtype = prefetch, dtype

    def wrap(self, model, make_optimizer):
        import deepspeed

        # Else it spends a minute compiling an all-reduce that training does not use.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        gc.freeze()  # it collects garbage again and again
        zero = {
            "stage": 3,
            "stage3_param_persistence_threshold": 0,
            "stage3_max_reuse_distance": 0,
            "stage3_prefetch_bucket_size": self.prefetch,
            "reduce_bucket_size": 1_000_000,
        }
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_accumulation_steps": 2,
            "gradient_clipping": 0,
            "zero_allow_untested_optimizer": True,
            "bf16": {"enabled": self.dtype == torch.bfloat16},
            "zero_optimization": zero,
        }
        optimizer = make_optimizer(model)
        self.model = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]

    def backward(self, loss, last):
        self.model.backward(2 * loss)  # it averages over the micro-batches
        self.model.step()

        # DeepSpeed 0.19.6 gathers on a stream that does not wait for the step. On a busy card, the
        # first layer of the next forward then gets another rank's old shard.
        if self.model.device.type == "cuda":
            torch.cuda.synchronize()

    def check_released(self, released):
        """Once it has seen a pass, prefetching has them back for backward before forward ends."""
        assert all(released[:1] if self.prefetch else released), released

    def full_parameters(self):
        import deepspeed

        # One at a time: of several gathers it waits only for the last, and gloo reorders them.
        whole = {}
        for name, param in self.model.module.named_parameters():
            with deepspeed.zero.GatheredParameters(param):
                whole[name] = param.clone()
        return whole

    def check_collectives(self, counted, native, case):
        """Its gathers vary with prefetching, but must not grow with the tiles."""
        first = counted[0]
        assert first["reduce"] == native["reduce"] > 0, (first, native)
        assert all(one["gather"] <= native["gather"] for one in counted), (counted, native)
        assert first["all-reduce"] == native["all-reduce"], (first, native)


ALL = {
    "ddp": Ddp,
    "fsdp1_block": partial(Fsdp1, "block", use_orig_params=True),
    "fsdp1_mlp": partial(Fsdp1, "mlp", use_orig_params=True),
    "fsdp1_mlp_flat": partial(Fsdp1, "mlp", use_orig_params=False),
    "fsdp1_linear": partial(Fsdp1, "linear", use_orig_params=True),
    "fsdp1_adapter": partial(Fsdp1, "adapter", use_orig_params=True),
    "fsdp1_bf16": partial(Fsdp1, "block", torch.bfloat16, use_orig_params=True),
    "fsdp2_block": partial(Fsdp2, "block"),
    "fsdp2_mlp": partial(Fsdp2, "mlp"),
    "fsdp2_linear": partial(Fsdp2, "linear"),
    "fsdp2_adapter": partial(Fsdp2, "adapter"),
    "fsdp2_group": partial(Fsdp2, "group"),
    "fsdp2_bf16": partial(Fsdp2, "block", torch.bfloat16),
    "zero3": partial(Zero3, prefetch=0),
    "zero3_prefetch": partial(Zero3, prefetch=20_000),
    "zero3_bf16": partial(Zero3, prefetch=0, dtype=torch.bfloat16),
}
