"""Turn what a caller sends into checked `Generation`s, before any of it reaches the engine."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from typing import Any, cast

from fmha_serve.core.errors import RequestError
from fmha_serve.engine.admission import Admission
from fmha_serve.engine.chat import harmony
from fmha_serve.engine.chat.reply_grammar import ReplyLayout, reply_grammar
from fmha_serve.engine.chat.template import Conversation
from fmha_serve.engine.chat.tools import Tool, ToolChoice, tool_use
from fmha_serve.engine.generation import Generation
from fmha_serve.engine.grammar.rules import check_grammar, lark_grammar, response_rule
from fmha_serve.engine.sampling_params import SamplingParams
from fmha_serve.engine.text import TextCodec

Prompt = str | Sequence[int]


def is_one_prompt(prompts: Prompt | Sequence[Prompt]) -> bool:
    return isinstance(prompts, str) or (len(prompts) > 0 and isinstance(prompts[0], Integral))


def as_prompts(prompts: Prompt | Sequence[Prompt]) -> Sequence[Prompt]:
    return cast(Sequence[Prompt], [prompts] if is_one_prompt(prompts) else prompts)


class ChatGeneration(Generation):
    def __init__(
        self, prompt: list[int], params: SamplingParams, codec: TextCodec, layout: ReplyLayout
    ) -> None:
        # Some gpt-oss checkpoints do not list the token that ends a call among those that end a sequence.
        stops = harmony.STOPS if codec.chat.is_harmony and not params.ignore_eos else ()
        end_tokens = [codec.added_tokens[stop] for stop in stops if stop in codec.added_tokens]
        super().__init__(prompt, params, codec, is_reply=True, end_tokens=end_tokens)
        self.layout = layout


@dataclass(frozen=True)
class Intake:
    """Its methods raise `RequestError`. They can be slow, so a server calls them off its event loop."""

    admission: Admission
    codec: TextCodec | None

    def completion(
        self, prompt: Prompt, params: SamplingParams, *, add_special_tokens: bool = True
    ) -> Generation:
        return self.completions([prompt], params, add_special_tokens=add_special_tokens)[0]

    def completions(
        self, prompts: Sequence[Prompt], params: SamplingParams, *, add_special_tokens: bool = True
    ) -> list[Generation]:
        """Their choices are numbered through."""
        if params.thinking_token_budget is not None:
            raise RequestError("thinking_token_budget applies only to chat.", "thinking_token_budget")
        rule = response_rule(params.response_format)
        params = self._constrained(params, rule and lark_grammar(rule))
        codec = self.codec if params.detokenize else None
        return [
            Generation(
                self._admit(prompt, params, add_special_tokens), params, codec, first_index=at * params.n
            )
            for at, prompt in enumerate(prompts)
        ]

    def chat(
        self,
        messages: Conversation,
        params: SamplingParams,
        *,
        tools: Sequence[Tool] = (),
        tool_choice: ToolChoice = "auto",
        parallel_tool_calls: bool = True,
        documents: Sequence[Mapping[str, str]] = (),
        add_generation_prompt: bool = True,
        add_special_tokens: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        prompt_token_ids: Sequence[int] | None = None,
    ) -> ChatGeneration:
        """`prompt_token_ids` is the conversation as the caller has rendered it."""
        codec = self._codec_for("messages")
        if not params.detokenize:
            raise RequestError("detokenize applies only to completions.", "detokenize")
        # A model whose template has no tools tends to invent their names.
        calls = tool_use(tools, tool_choice, parallel=parallel_tool_calls, is_trusted=codec.chat.knows_tools)
        answer_rule = response_rule(params.response_format)
        if calls and calls.is_required and answer_rule:
            raise RequestError(
                "response_format cannot take effect when tool_choice requires a call. Leave one out.",
                "response_format",
            )
        if calls:
            codec.chat.check_tool_format()
        prompt: Prompt | None = prompt_token_ids
        if prompt is None:
            render = partial(
                codec.chat.render,
                messages,
                tools=tools if calls else (),  # A model that sees tools would call them as text.
                documents=documents,
                add_generation_prompt=add_generation_prompt,
                variables=chat_template_kwargs,
                response_format=params.response_format,
            )
            prompt = render()
            if codec.chat.guards_control_tokens:
                self._check_guarded(prompt, codec, add_special_tokens)
                prompt = render(tokenize=True)
        token_ids = self._admit(prompt, params, add_special_tokens)

        reasoning = codec.chat.reasoning_format
        budget = params.thinking_token_budget
        if reasoning is None and budget is not None:
            raise RequestError(
                "thinking_token_budget needs a model that reasons, and a reasoning_parser. Leave it out.",
                "thinking_token_budget",
            )
        ending = codec.ending_of(token_ids) if reasoning else ""
        layout = ReplyLayout(
            reasoning=None if reasoning and ending.endswith(reasoning.closer) else reasoning,
            starts_in_reasoning=reasoning is not None and ending.endswith(reasoning.opener),
            tool_format=codec.chat.tool_format if calls else None,
            tools=calls,
            is_answer_shaped=answer_rule is not None,
            is_harmony=codec.chat.is_harmony and bool(reasoning or calls),
        )
        budget = budget and min(budget, self.admission.max_seq_len)
        params = self._constrained(params, reply_grammar(layout, answer_rule, budget, codec.added_tokens))
        return ChatGeneration(token_ids, params, codec.showing_markers, layout)

    def _check_guarded(self, text: str, codec: TextCodec, add_special_tokens: bool) -> None:
        if add_special_tokens:
            raise RequestError(
                "add_special_tokens cannot be used with a tokenizer that sets sanitize_control_tokens.",
                "add_special_tokens",
            )
        # transformers would tokenise a hopeless prompt whole. This refuses it early.
        codec.encode(text, add_special_tokens=False, max_seq_len=self.admission.max_seq_len)

    def _constrained(self, params: SamplingParams, grammar: str | None) -> SamplingParams:
        """The engine knows only `grammar`."""
        if params.grammar is not None:
            if grammar is not None:
                raise RequestError(
                    "grammar cannot be combined with response_format, enforced tools or a thinking budget.",
                    "grammar",
                )
            check_grammar(grammar := params.grammar)
        if grammar is None:
            return params
        self._codec_for("response_format")
        return replace(params, grammar=grammar, response_format=None)

    def _admit(self, prompt: Prompt, params: SamplingParams, add_special_tokens: bool) -> list[int]:
        if params.stop:
            self._codec_for("stop")
        keep = params.truncate_prompt_tokens
        if isinstance(prompt, str):
            prompt = self._codec_for("prompt").encode(
                prompt,
                add_special_tokens=add_special_tokens,
                max_seq_len=self.admission.max_seq_len,
                last=keep,
            )
        if keep is not None:
            prompt = prompt[-keep:]
        self.admission.validate(prompt, params)
        return list(prompt)

    def _codec_for(self, param: str) -> TextCodec:
        if self.codec is None:
            raise RequestError(
                f"This model has no tokenizer, so it cannot serve {param}. Use token ids, or "
                "start it with a tokenizer.",
                param,
            )
        return self.codec
