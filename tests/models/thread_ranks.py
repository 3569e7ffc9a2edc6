"""Ranks as threads of one process, over real gloo groups on the loopback interface."""

import os
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist

from fmha_serve.core.collectives import connect
from fmha_serve.core.mapping import Mapping

GPT_OSS_LAYOUTS = [
    *("tp1", "tp2", "tp2_ep2", "tp4", "tp4_ep4", "tp4_moetp2_ep2", "tp8", "tp8_ep8"),
    *("dep2", "dep4", "dep4_moetp2_ep2", "dep8"),
]
R1_LAYOUTS = [
    *GPT_OSS_LAYOUTS[1:],
    *("tp8_moetp4_ep2", "tp8_moetp2_ep4", "dep4_moetp4", "dep8_moetp8", "dep8_moetp2_ep4", "dep16"),
]


def layout(name):
    """The mapping that a name such as `tp4_moetp2_ep2` stands for."""
    keys = [part.rstrip("0123456789") for part in name.split("_")]
    sizes = {key: int(part.removeprefix(key)) for key, part in zip(keys, name.split("_"), strict=True)}
    return Mapping.of(
        sizes[keys[0]],
        sizes.get("pp", 1),
        sizes.get("cp", 1),
        attention_dp="dep" in sizes,
        moe_tp=sizes.get("moetp"),
        moe_ep=sizes.get("ep"),
    )


def every_rank(name):
    mapping = layout(name)
    return [mapping.at(rank) for rank in range(mapping.world_size)]


def on_every_rank(name, work):
    """What `work(ranks)` gives on each."""
    store = dist.HashStore()
    timeout = timedelta(seconds=120 if torch.cuda.is_available() else 20)  # a GPU's ranks compile kernels

    def run(mapping):
        def new_group(members):
            """`dist.new_group` keeps one rank for the whole process."""
            if mapping.rank not in members:
                return None
            place = dist.PrefixStore(str(members), store), members.index(mapping.rank), len(members)
            group, gloo = dist.ProcessGroup(*place), dist.ProcessGroup.BackendType.GLOO
            group._set_default_backend(gloo)
            group._register_backend(torch.device("cpu"), gloo, dist.ProcessGroupGloo(*place, timeout))
            return group

        ranks = connect(mapping, new_group)
        with torch.inference_mode():
            return ranks, work(ranks)  # no group may close while another rank still uses it

    mappings = every_rank(name)
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"), ThreadPoolExecutor(len(mappings)) as pool:
        return [result for _, result in list(pool.map(run, mappings))]
