"""A transformers model as the engine's `Model`. Its layers' attention goes to our cache and routes."""

import math
from collections.abc import Sequence
from itertools import count
from typing import Any

import torch

from fmha_serve.kvcache.manager import CachedLayer
from fmha_serve.kvcache.write import write_kv
from fmha_serve.models import calibration
from fmha_serve.models.adapter.inspection import Recorder, load_inspected, logit_scale, waits_for_device
from fmha_serve.models.adapter.modules import Call, detach_body, run_head, run_tokens
from fmha_serve.models.checkpoint.weights import Weights
from fmha_serve.models.families.adapted import Adapted
from fmha_serve.models.head_transform import HeadTransform
from fmha_serve.models.parts import Attention


class AdaptedModel:
    @torch.no_grad()
    def __init__(self, config: Adapted, weights: Weights, first_layer: int = 0) -> None:
        self.config = config
        self.device = weights.device
        self.kv_scales: dict[int, tuple[float, float]] = {}
        self._first_layer = first_layer
        self._transforms: dict[int, HeadTransform] = {}
        self._head = model = load_inspected(config, weights)
        self.is_capturable = self.device.type != "cuda" or not waits_for_device(model)
        self.embedding: torch.Tensor = model.get_input_embeddings().weight
        self._body = detach_body(model)

    def forward(
        self,
        tokens: torch.Tensor,
        positions: torch.Tensor,
        attention: Attention,
        rows: torch.Tensor | None = None,
    ) -> torch.Tensor:
        numbers = count()
        output = self._run(tokens, positions, lambda call: self._attend(next(numbers), call, attention))
        hidden: torch.Tensor = output.last_hidden_state[:, 0]
        return hidden if rows is None else hidden[rows]

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        return run_head(self._head, hidden)

    @torch.no_grad()
    def calibrate(self, layers: Sequence[CachedLayer]) -> None:
        """Queries and keys get the decoder's transform. Values are only brought into the cache's range,
        since the projections that would take up their transform differ from model to model."""
        quantized = [layer for layer in layers if layer.kv_dtype.is_quantized]
        if not quantized:
            return
        tokens = calibration.sample_tokens(self.config.vocab_size, self.device)
        spread = calibration.spread_positions(self.config.context_length, self.device).long()
        recorder = Recorder()
        self._run(tokens, spread.maximum(torch.arange(len(tokens), device=self.device)), recorder)
        for layer in quantized:
            number, spec = layer.index - self._first_layer, layer.spec
            call = recorder.calls[number]
            heads = torch.cat([call.query, call.key], 1).float()
            # Centring moves all logits of a row alike, which a sink or a cap would tell.
            centres = not (spec.has_sinks or spec.soft_cap)
            self._transforms[number] = calibration.fit_keys(heads, spec.num_kv_heads, centres=centres)
            peak = float(call.value.abs().max())
            self.kv_scales[layer.index] = 1.0, peak / calibration.STORED_PEAK if 0 < peak < math.inf else 1.0

    def _run(self, tokens: torch.Tensor, positions: torch.Tensor, attend: Any) -> Any:
        # A draft may look beyond the context, where a table of learned positions has no row.
        return run_tokens(self._body, tokens, positions.clamp_max(self.config.context_length - 1), attend)

    def _attend(self, number: int, call: Call, attention: Attention) -> torch.Tensor:
        spec, index, query, key = self.config.specs[number], self._first_layer + number, call.query, call.key
        if transform := self._transforms.get(number):
            heads = transform(torch.cat([query, key], 1)).to(query.dtype)
            query, key = heads.split_with_sizes([spec.num_heads, spec.num_kv_heads], 1)
        # The route has the scale that config.json shows. Any other goes into the queries.
        if not math.isclose(factor := logit_scale(call) / spec.softmax_scale, 1):
            query = query * factor
        write_kv(*attention.destination(index), key, call.value)
        return attention.read(index, query, call.options["s_aux"].float() if spec.has_sinks else None)
