"""Shortens the peers' autotuning, which would otherwise take minutes for each shape.

Each peer still times and picks its own kernel for each product, from the large tiles alone.
"""

import functools
import os
from collections.abc import Callable
from typing import Any

# Rows, columns, and whether two warpgroups alternate, all in clusters of 2 x 1. These are the tiles
# that SonicMoE, which is built on quack, chose for the H100.
QUACK_TILES = {(128, 256, False), (128, 192, True), (128, 128, True)}
TRIAL_MS = 60


@functools.cache
def shorten_quack() -> None:
    """Call this before importing `quack.mlp`, whose modules read the list when they load."""
    from quack import autotuner, gemm_config
    from triton.testing import do_bench

    every_config = gemm_config.get_all_configs

    def is_tried(config: Any) -> bool:
        tile = (config.tile_m, config.tile_n, config.pingpong)
        usual = tile in QUACK_TILES and config.cluster_m == 2 and not config.swap_ab
        return usual or config.device_capacity != 9

    def short_trial(
        kernel: Callable[..., object], args: Any, kwargs: Any, extra_kwargs: Any, quantiles: Any
    ) -> Any:
        call = functools.partial(kernel, *args[0], **kwargs[0], **extra_kwargs)
        return do_bench(call, rep=TRIAL_MS, quantiles=quantiles)

    gemm_config.get_all_configs = lambda *args, **kwargs: [
        config for config in every_config(*args, **kwargs) if is_tried(config)
    ]
    autotuner._bench_cuda_graph_l2_rotate = short_trial


@functools.cache
def shorten_sonic() -> None:
    """Its products are quack's. Its sums keep the wide blocks of no more rows than a token has."""
    os.environ["QUACK_COMPILE_WORKERS"] = "1"  # its workers would not see the shorter list
    shorten_quack()
    from sonicmoe.functional.reduction_over_k_gather import token_gather_sum_kernel as tuner
    from triton.testing import do_bench

    tuner.configs = [
        config
        for config in tuner.configs
        if config.kwargs["BLOCK_H"] >= 1024 and config.kwargs["BLOCK_K"] <= 8
    ]
    tuner.do_bench = functools.partial(do_bench, warmup=2, rep=10)


@functools.cache
def shorten_liger() -> None:
    from liger_kernel.ops import mlp

    for tuner in (mlp._swiglu_kernel_forward, mlp._swiglu_kernel_backward_dI):
        tuner.configs = [
            config
            for config in tuner.configs
            if config.kwargs["BLOCK_M"] == 128 and config.kwargs["GROUP_SIZE_M"] > 1
        ]
