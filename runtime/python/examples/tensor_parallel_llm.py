"""Greedy decoding with a real Llama-style model, tensor-parallel, with the norms fused.

    pip install transformers
    torchrun --standalone --nproc-per-node 3 tensor_parallel_llm.py

The tokens must be those that `transformers` gives in one process. On GPUs a decode step is one CUDA
graph, and `--compare nccl` times that against NCCL's all-reduce with a separate norm.
"""

import argparse
import os
from collections.abc import Callable
from typing import TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoTokenizer

import symheap
import symheap.pytorch

TIMED_STEPS = 200

# Takes this rank's part of a sum, the residual and a norm. Adds the sum to the residual, and
# returns the norm of that.
Reduce: TypeAlias = Callable[[Tensor, Tensor, nn.Module], Tensor]


def fused(communicator: symheap.Communicator) -> Reduce:
    def reduce(partial: Tensor, residual: Tensor, norm: nn.Module) -> Tensor:
        eps = norm.variance_epsilon
        epilogue = symheap.Epilogue(residual, norm.weight, norm_out=partial, eps=eps)
        communicator.all_reduce(partial, epilogue=epilogue, pdl=True)
        return partial

    return reduce


def unfused(group: dist.ProcessGroup) -> Reduce:
    def reduce(partial: Tensor, residual: Tensor, norm: nn.Module) -> Tensor:
        dist.all_reduce(partial, group=group)
        total = residual.add_(partial)
        return functional.rms_norm(total, norm.weight.shape, norm.weight, norm.variance_epsilon)

    return reduce


def own_part(linear: nn.Module, axis: int) -> Tensor:
    return linear.weight.chunk(dist.get_world_size(), axis)[dist.get_rank()].contiguous()


class Layer:
    """This rank's heads, with their cache, and its part of the MLP."""

    def __init__(self, whole: nn.Module, next_norm: nn.Module, length: int) -> None:
        attention, mlp = whole.self_attn, whole.mlp
        projections = [attention.q_proj, attention.k_proj, attention.v_proj]
        self.qkv = [own_part(linear, 0) for linear in projections]
        self.gate, self.up = own_part(mlp.gate_proj, 0), own_part(mlp.up_proj, 0)
        self.project, self.down = own_part(attention.o_proj, 1), own_part(mlp.down_proj, 1)
        self.norms = [whole.post_attention_layernorm, next_norm]
        self.head = attention.head_dim
        shape = (2, 1, len(self.qkv[1]) // self.head, length, self.head)
        self.keys, self.values = self.gate.new_zeros(shape)

    def attend(self, normed: Tensor, position: Tensor, turn: Tensor, mask: Tensor) -> Tensor:
        def rotated(heads: Tensor) -> Tensor:
            first, second = heads.chunk(2, -1)
            return heads * turn[0] + torch.cat([-second, first], -1) * turn[1]

        query, key, value = ((normed @ own.T).view(1, -1, 1, self.head) for own in self.qkv)
        self.keys.index_copy_(2, position, rotated(key))
        self.values.index_copy_(2, position, value)
        attended = functional.scaled_dot_product_attention(
            rotated(query), self.keys, self.values, mask, enable_gqa=True
        )
        return attended.reshape(1, -1) @ self.project.T

    def expand(self, normed: Tensor) -> Tensor:
        return (functional.silu(normed @ self.gate.T) * (normed @ self.up.T)) @ self.down.T


class Decoder:
    """A step reads `token` and `position`, and writes the next token, so a graph can repeat it."""

    def __init__(self, whole: nn.Module, length: int, reduce: Reduce) -> None:
        self.whole, self.reduce, model = whole, reduce, whole.model
        norms = [*(layer.input_layernorm for layer in model.layers[1:]), model.norm]
        self.layers = [Layer(*pair, length) for pair in zip(model.layers, norms, strict=True)]
        self.places = torch.arange(length, device=whole.device)
        self.turns = torch.cat(model.rotary_emb(model.norm.weight, self.places[None]))
        self.token, self.position = self.places.new_zeros(2, 1)
        self.step: Callable[[], None] = self._step
        if self.token.is_cuda:
            self._step()
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                self._step()
            self.step = graph.replay

    def _step(self) -> None:
        residual = self.whole.model.embed_tokens(self.token)
        normed = self.whole.model.layers[0].input_layernorm(residual)
        turn, mask = self.turns[:, self.position], (self.places <= self.position)[None]
        for layer in self.layers:
            attended = layer.attend(normed, self.position, turn, mask)
            normed = self.reduce(attended, residual, layer.norms[0])
            normed = self.reduce(layer.expand(normed), residual, layer.norms[1])
        self.token.copy_(self.whole.lm_head(normed).argmax(-1))

    def generate(self, prompt: list[int], count: int) -> list[int]:
        tokens = list(prompt)
        for position in range(len(prompt) + count - 1):
            self.token.fill_(tokens[position])
            self.position.fill_(position)
            self.step()
            if position + 1 == len(tokens):
                tokens.append(int(self.token))
        return tokens[len(prompt) :]

    def microseconds(self) -> float:
        """For one step, on the slowest rank."""
        begin, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        dist.barrier()
        begin.record()
        for _ in range(TIMED_STEPS):
            self.step()
        end.record()
        end.synchronize()
        own = torch.tensor(begin.elapsed_time(end) * 1000 / TIMED_STEPS, device="cuda")
        dist.all_reduce(own, dist.ReduceOp.MAX)
        return float(own)


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def run(args: argparse.Namespace, device: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    # In 16 bits, the order of a sum can change a token.
    whole = AutoModelForCausalLM.from_pretrained(args.model).to(device, torch.float32)
    config, ranks = whole.config, dist.get_world_size()
    if config.num_key_value_heads % ranks or config.intermediate_size % ranks:
        sizes = f"{config.num_key_value_heads} key heads and {config.intermediate_size} MLP rows"
        raise SystemExit(f"{ranks} ranks do not divide the model's {sizes}")
    chat = [{"role": "user", "content": args.prompt}]
    text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    prompt = tokenizer(text, return_tensors="pt").to(device)
    given = prompt.input_ids[0].tolist()
    alone = whole.generate(**prompt, max_new_tokens=args.tokens, do_sample=False)
    expected = alone[0, len(given) :].tolist()

    communicator = symheap.pytorch.communicator()
    contenders = {"symheap, fused": fused(communicator)}
    if args.compare:
        contenders[f"{args.compare} and a norm"] = unfused(dist.new_group(backend=args.compare))
    for name, reduce in contenders.items():
        decoder = Decoder(whole, len(given) + len(expected), reduce)
        tokens = decoder.generate(given, len(expected))
        communicator.synchronize()
        say(f"{name}: {tokenizer.decode(tokens)!r}")
        if tokens != expected:
            raise SystemExit(f"FAIL: one process gives {tokenizer.decode(expected)!r}")
        if device == "cuda":
            say(f"{name}: {decoder.microseconds():.0f} us a step")
    say(f"PASS: {ranks} ranks on {communicator.backend} give one process's {len(expected)} tokens")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="or a folder"
    )
    parser.add_argument("--prompt", default="Why is the sky blue?")
    parser.add_argument("--tokens", type=int, default=32, help="the most to generate")
    parser.add_argument("--compare", metavar="BACKEND", help="also decode with its all-reduce")
    args = parser.parse_args()

    if gpus := torch.cuda.device_count():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)
    dist.init_process_group("symheap")
    with torch.no_grad():
        run(args, "cuda" if gpus else "cpu")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
