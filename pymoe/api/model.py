"""A model and one context on it."""

import ctypes
import json
import os
import threading
import weakref
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from itertools import takewhile
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pymoe.api import processes
from pymoe.api.chat_request import Messages, chat_body, has_wordless_call, require_messages, require_text
from pymoe.api.native_reply import ChatFormat, NativeReply
from pymoe.api.reply import Ending, Reply
from pymoe.api.sampling import sampling_body, stop_strings, text_until
from pymoe.api.stats import Stats
from pymoe.api.stream import Stream
from pymoe.errors import Error, InputError
from pymoe.models import lookup
from pymoe.native import backends, libllama, limits
from pymoe.native.libllama import lib


def _free_in(process: int, cleanup: ExitStack) -> None:
    """A forked child has none of the model's threads, and shares its rings and its GPU with the parent."""
    if os.getpid() == process:
        cleanup.close()


def _as_stream(stream: object) -> Stream | None:
    if isinstance(stream, Stream):
        return stream
    if not stream:
        return None
    if stream is True:
        return Stream()
    if isinstance(stream, str | Integral):
        return Stream(slots=stream if isinstance(stream, str) else int(stream))
    raise InputError(f'stream must be a pymoe.Stream, or its slots, such as "25%", "24G" or 512, not {stream!r}')


class Model:
    """A GGUF model, resident or streamed. Close it, or use it in a `with` block.

    `path` is any shard, `repo:quant` on Hugging Face, or a name that `pymoe list` shows.
    `stream` is a Stream, or only its slots, such as "25%"; None is resident.
    `device` is a ggml name such as "Vulkan0" or "cpu"; None prefers GPUs.
    `context` and `batch` count tokens, and the context is shared by `sequences`.
    `repack` allows upstream's repacked CPU kernels. They round differently, so a streamed model then equals
    the resident one only if its slots are repacked too (`Stream.repack`).

    It belongs to the process that opened it: in a forked child, using it raises Error and closing it does nothing.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        stream: Stream | str | int | None = None,
        device: str | None = None,
        *,
        context: int = 4096,
        batch: int = 512,
        sequences: int = 1,
        threads: int | None = None,
        repack: bool = False,
        micro_batch: int | None = None,
    ) -> None:
        if not isinstance(path, str | bytes | os.PathLike):
            raise InputError(f"path must be a file's path or a repo:quant, not {path!r}")
        if not isinstance(device, str | None):
            raise InputError(f'device must be a name, such as "cpu" or "Vulkan0", not {device!r}')
        stream = _as_stream(stream)
        threads = libllama.default_threads() if threads is None else threads
        limits.require("context", context, 1, limits.MOST_CONTEXT)
        limits.require("batch", batch, 1, limits.MOST_BATCH)
        micro_batch = batch if micro_batch is None else micro_batch
        limits.require("micro_batch", micro_batch, 1, batch)
        limits.require("sequences", sequences, 1, limits.MOST_SEQUENCES)
        limits.require("threads", threads, 1, limits.MOST_THREADS)
        limits.require_token_each("batch", batch, sequences)
        limits.require_token_each("micro_batch", micro_batch, sequences)
        limits.require_token_each("context", context, sequences)
        backends.require_devices([device, stream.device if stream else None])
        self.path = lookup.resolve(path)
        self._process = os.getpid()
        self._lock = threading.RLock()
        self._final_stats = Stats()
        self._resets = 0
        self._generated: list[int] = []  # the tokens in the context

        wanted = lib.llama_context_default_params()
        wanted.n_ctx, wanted.n_batch, wanted.n_ubatch = context, batch, micro_batch
        wanted.n_seq_max, wanted.kv_unified = sequences, True
        wanted.n_threads = wanted.n_threads_batch = threads
        devices = (device or libllama.default_device(), stream.device if stream else None)
        processes.admit_model(on_gpu=any(name and name.strip().lower() != "cpu" for name in devices))
        params = libllama.model_params(device)
        params.use_extra_bufts = repack
        with ExitStack() as cleanup:
            self._model = self._load(params, wanted, stream)
            cleanup.callback(lib.llama_model_free, self._model)
            self._context = lib.llama_init_from_model(self._model, wanted)
            if not self._context:
                raise Error(f"cannot create a context for {self.path}: {libllama.take_logged_error()}")
            cleanup.callback(lib.llama_free, self._context)
            self.batch_size: int = lib.llama_n_batch(self._context)
            self._batch = lib.llama_batch_init(self.batch_size, 0, 1)
            cleanup.callback(lib.llama_batch_free, self._batch)
            self._free = weakref.finalize(self, _free_in, self._process, cleanup.pop_all())
        self._vocabulary = lib.llama_model_get_vocab(self._model)
        self._format: ChatFormat | None = None
        self._sequences = sequences
        self.vocabulary_size: int = lib.llama_vocab_n_tokens(self._vocabulary)
        self.context_size: int = lib.llama_n_ctx(self._context)

    def _load(self, params: Any, context: Any, stream: Stream | None) -> Any:
        with libllama.loading(stream.variables() if stream else {}, context):
            model = lib.llama_model_load_from_file(os.fsencode(self.path), params)
        if not model:
            raise InputError(f"cannot load {self.path}: {libllama.take_logged_error()}")
        return model

    def close(self) -> None:
        if os.getpid() != self._process:
            return
        with self._lock:
            self._final_stats = self.stats
            self._free()

    def __enter__(self) -> "Model":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _own_lock(self) -> AbstractContextManager[bool]:
        processes.require_same(self._process, "the model")  # a thread that the child lacks may hold the lock
        return self._lock

    @contextmanager
    def _open(self) -> Iterator[None]:
        with self._own_lock():
            if not self._free.alive:
                raise Error("the model is closed")
            yield

    @property
    def stats(self) -> Stats:
        """The streamer's counters since loading. They stay readable after closing."""
        with self._own_lock() if self._free.alive else nullcontext():
            if not self._free.alive:
                return self._final_stats
            return Stats(**json.loads(libllama.text_of(lib.pymoe_stats(self._model)) or "{}"))

    @property
    def trace_error(self) -> str:
        """Why `Stream.trace` has stopped being written, or an empty string."""
        with self._open():
            return libllama.text_of(lib.pymoe_trace_error(self._model))

    def tokenize(self, text: str) -> list[int]:
        """With the start token where the model wants one. Control tokens in the text are recognised."""
        if not isinstance(text, str):
            raise InputError(f"the text must be a str, not {type(text).__name__}")
        data = text.encode(errors="replace")
        tokens = (lib.llama_token * (3 * len(data) + 8))()
        with self._open():
            self._require_tokenizer()
            count = lib.llama_tokenize(self._vocabulary, data, len(data), tokens, len(tokens), True, True)
        return tokens[:count]

    def _require_tokenizer(self) -> None:
        if lib.llama_vocab_type(self._vocabulary) == lib.LLAMA_VOCAB_TYPE_NONE:
            raise InputError(f"{self.path} has no tokenizer")

    def _chat_format(self) -> ChatFormat:
        self._require_tokenizer()
        self._format = self._format or ChatFormat(self._model)
        return self._format

    def _render(self, messages: Messages) -> dict[str, str]:
        require_text(messages)
        with self._open():
            return self._chat_format().render({"messages": messages})

    def chat_prompt(self, messages: Messages) -> str:
        """Messages with a "role" and a "content", in the model's chat format, up to where its reply starts."""
        return self._render(messages)["plain"]

    def chat_tokens(self, messages: Messages) -> list[int]:
        """That prompt as tokens. A control token that a user's or a tool's message quotes stays text."""
        return self.tokenize(self._render(messages)["marked"])

    def logits(self, tokens: Sequence[int], batch: int | None = None, skip: int = 0) -> NDArray[np.float32]:
        """[tokens, vocabulary], from an empty context, `batch` tokens at a time.

        The first `skip` rows are not computed, and left zero.
        """
        return self.parallel_logits([tokens], batch, skip)[0]

    def parallel_logits(
        self, sequences: Sequence[Sequence[int]], batch: int | None = None, skip: int = 0
    ) -> NDArray[np.float32]:
        """[sequences, tokens, vocabulary] for sequences of one length, which share every batch."""
        batch = self.batch_size if batch is None else batch
        if not 1 <= len(sequences) <= min(self._sequences, batch) or len({len(s) for s in sequences}) != 1:
            raise InputError(
                f"give 1 to {self._sequences} sequences of one length, and a batch that holds a token of each"
            )
        if batch > self.batch_size:
            raise InputError(f"the model was opened for batches of up to {self.batch_size} tokens")
        length, step = len(sequences[0]), batch // len(sequences)
        with self._open():
            self._reset([token for sequence in sequences for token in sequence])
            out = np.zeros((len(sequences), length, self.vocabulary_size), np.float32)
            for start in range(0, length, step):
                rows = [(s, p) for s in range(len(sequences)) for p in range(start, min(length, start + step))]
                self._decode([(sequences[s][p], p, s, p >= skip) for s, p in rows])
                for i, row in enumerate(rows):
                    if row[1] >= skip:
                        out[row] = np.ctypeslib.as_array(lib.llama_get_logits_ith(self._context, i), out.shape[-1:])
        return out

    def generate(
        self,
        prompt: str | Sequence[int],
        max_tokens: int = 128,
        temperature: float = 0,
        seed: int | None = 0,
        reuse: bool = False,
        *,
        stop: str | Sequence[str] | None = None,
        top_p: float = 1,
        **samplers: Any,
    ) -> Iterator[str]:
        """Yields one piece of text for each token, and ends before the first `stop` string. Greedy at temperature 0.

        With `reuse`, what the prompt shares with the previous generation is not run again, as in a chat.
        `samplers` are llama-server's, such as `top_k`, `min_p` and `repeat_penalty`.
        """
        samplers |= {"temperature": temperature, "top_p": top_p, "seed": seed}
        return self._text(prompt, max_tokens, Ending(), reuse, stop, **samplers)

    def chat(
        self,
        messages: Messages,
        max_tokens: int | None = None,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool | None = None,
        response_format: Mapping[str, Any] | None = None,
        reasoning_effort: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Reply:
        """Yields the reply, by default until it ends or the context is full. The options are `generate`'s.

        The named arguments are OpenAI's, as llama-server takes them. With any of them, the reply is parsed as the
        server parses it, and its reasoning and its tool calls are kept out of the text.
        """
        named = {
            "tools": tools,
            "tool_choice": tool_choice,
            "parallel_tool_calls": parallel_tool_calls,
            "response_format": response_format,
            "reasoning_effort": reasoning_effort,
            "chat_template_kwargs": chat_template_kwargs,
        }
        named = {name: value for name, value in named.items() if value is not None}
        most, ending = self.context_size if max_tokens is None else max_tokens, Ending()
        if named or has_wordless_call(messages):
            return Reply(self._parsed_text(chat_body(messages, named), most, ending, **options), ending)
        require_messages(messages)
        return Reply(self._text(self.chat_tokens(messages), most, ending, **options), ending)

    def _text(
        self,
        prompt: str | Sequence[int],
        most: int,
        ending: Ending,
        reuse: bool = False,
        stop: str | Sequence[str] | None = None,
        **samplers: Any,
    ) -> Generator[str, None, None]:
        body, stops = sampling_body(self.vocabulary_size, **samplers), stop_strings(stop)
        with self._open():
            sampler = NativeReply(self._model, body)
        return text_until(stops, map(self._piece, self._start(prompt, most, ending, sampler, reuse)))

    def _parsed_text(
        self,
        body: dict[str, Any],
        most: int,
        ending: Ending,
        reuse: bool = False,
        stop: str | Sequence[str] | None = None,
        **samplers: Any,
    ) -> Generator[str, None, None]:
        body |= sampling_body(self.vocabulary_size, **samplers) | {"stop": stop_strings(stop)}
        with self._open():
            if body.get("tools"):
                self._chat_format().require_tools()
            reply = NativeReply(self._model, body, self._chat_format())
        return self._parse(reply, self._start(reply.prompt, most, ending, reply, reuse), ending)

    def _parse(self, reply: NativeReply, tokens: Iterator[int], ending: Ending) -> Generator[str, None, None]:
        said = 0
        for token in tokens:
            with self._open():
                message = reply.add(token)
            if not message["goes_on"]:
                break
            if fresh := message["content"][said:]:
                said += len(fresh)
                yield fresh
        ending.take(message := reply.finish())
        if fresh := message["content"][said:]:
            yield fresh

    def _start(
        self, prompt: str | Sequence[int], most: int, ending: Ending, sampler: NativeReply, reuse: bool
    ) -> Iterator[int]:
        """Refuses a bad prompt at once, and decodes only when tokens are asked for."""
        tokens = self.tokenize(prompt) if isinstance(prompt, str) else list(prompt)
        if not tokens:
            raise InputError("the prompt is empty")
        with self._open():
            pairs = zip(self._generated if reuse else [], tokens[:-1], strict=False)
            shared = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
            resets = self._reset(tokens, shared)
            sampler.accept_prompt(tokens)
        count = min(most, self.context_size - len(tokens) + 1)
        return self._generate(tokens[len(self._generated) :], count, sampler, resets, ending)

    def _generate(
        self, pending: list[int], count: int, sampler: NativeReply, resets: int, ending: Ending
    ) -> Iterator[int]:
        for _ in range(count):
            with self._open():
                if resets != self._resets:
                    raise Error("the model has been used for something else since this generation began")
                entries = [
                    (token, len(self._generated) + i, 0, i == len(pending) - 1) for i, token in enumerate(pending)
                ]
                for start in range(0, len(entries), self.batch_size):
                    self._decode(entries[start : start + self.batch_size])
                self._generated += pending
                token = sampler.pick(self._context)
                if lib.llama_vocab_is_eog(self._vocabulary, token):
                    return
            pending = [token]
            yield token
        ending.reason = "length"

    def _piece(self, token: int) -> bytes:
        piece = ctypes.create_string_buffer(1024)
        with self._open():
            size = lib.llama_token_to_piece(self._vocabulary, token, piece, len(piece), 0, False)
        return piece.raw[: max(size, 0)]

    def _reset(self, tokens: Sequence[int], keep: int = 0) -> int:
        if len(tokens) > self.context_size:
            raise InputError(f"{len(tokens)} tokens do not fit a context of {self.context_size}")
        if not all(isinstance(token, int | np.integer) and 0 <= token < self.vocabulary_size for token in tokens):
            raise InputError(f"tokens must be integers from 0 to {self.vocabulary_size - 1}")
        memory = lib.llama_get_memory(self._context)
        # Recurrent and sliding-window layers cannot go back.
        if not (keep and lib.llama_memory_seq_pos_min(memory, 0) == 0 and lib.llama_memory_seq_rm(memory, 0, keep, -1)):
            lib.llama_memory_clear(memory, False)
            keep = 0
        del self._generated[keep:]
        self._resets += 1
        return self._resets

    def _decode(self, entries: Sequence[tuple[int, int, int, bool]]) -> None:
        batch = self._batch
        batch.n_tokens = len(entries)
        for i, (token, position, sequence, wanted) in enumerate(entries):
            batch.token[i], batch.pos[i], batch.logits[i] = int(token), position, wanted
            batch.n_seq_id[i], batch.seq_id[i][0] = 1, sequence
        if lib.llama_decode(self._context, batch) != 0:
            logged = libllama.take_logged_error()
            raise Error(libllama.text_of(lib.pymoe_context_error(self._context)) or f"decoding failed: {logged}")
