"""llama.cpp as a peer for whole models, through the C interface that llama-cpp-python holds."""

import ctypes
import os
import tempfile
import weakref
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from genai_ops.bench.case import NotMeasured
from genai_ops.bench.peers import library
from genai_ops.runtime import tuning_cache

NAME = "llama.cpp"
FILE_TYPES = {"Q8_0": 7, "Q4_0": 2}
_SILENCE = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p)(lambda *_: None)


def _library() -> Any:
    llama = library("llama_cpp", "llama-cpp-python")
    llama.llama_log_set(_SILENCE, None)
    llama.llama_backend_init()
    capability, built_with = (
        torch.backends.cpu.get_cpu_capability(),
        llama.llama_print_system_info(),
    )
    needed = {
        "AVX2": capability in ("AVX2", "AVX512"),
        "AVX512": capability == "AVX512",
        "AVX512_VNNI": capability == "AVX512" and torch.cpu._is_vnni_supported(),
        "AMX_INT8": torch.cpu._is_amx_tile_supported(),
    }
    for name, is_needed in needed.items():
        if is_needed and f" {name} = 1".encode() not in built_with:
            raise NotMeasured(f"it was built without {name}, which this CPU has; build it here")
    return llama


def _write_gguf(model: Any, path: Path) -> None:
    """A Llama model in bf16. It has no tokenizer, since both sides get the same token numbers."""
    gguf, config = library("gguf", "gguf"), model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        tensor, stored = parameter.detach(), names.get_name(name, try_suffixes=[".weight"])
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # Its rotary embedding pairs adjacent features, and transformers' pairs the halves.
            tensor = tensor.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2)
            tensor = tensor.flatten(0, 2)
        if tensor.dim() == 1:
            writer.add_tensor(stored, tensor.float().numpy())
        else:
            bf16 = gguf.GGMLQuantizationType.BF16
            writer.add_tensor(stored, tensor.view(torch.uint8).numpy(), raw_dtype=bf16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _quantized_file(llama: Any, model: Any, name: str, file_type: str) -> Path:
    """By llama.cpp's own quantizer. It is kept beside the tuning cache."""
    folder = tuning_cache.path().parent / "gguf"
    path = folder / f"{name.replace('/', '--')}-{file_type}-{llama.__version__}.gguf"
    if path.exists():
        return path
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as drafts:
        floats, draft = Path(drafts, "floats"), Path(drafts, "quantized")
        _write_gguf(model, floats)
        options = llama.llama_model_quantize_default_params()
        options.ftype = FILE_TYPES[file_type]
        if llama.llama_model_quantize(os.fsencode(floats), os.fsencode(draft), options):
            raise NotMeasured(f"it could not quantize {name} to {file_type}")
        draft.replace(path)
    return path


class Sequence:
    """One sequence of up to `length` tokens, on as many threads as torch has now."""

    def __init__(self, model: Any, name: str, file_type: str, length: int) -> None:
        llama = self._llama = _library()
        path = _quantized_file(llama, model, name, file_type)
        placement = llama.llama_model_default_params()
        placement.n_gpu_layers = 0
        weights = llama.llama_model_load_from_file(os.fsencode(path), placement)
        if not weights:
            raise NotMeasured(f"it could not load {path}; delete that file")
        weakref.finalize(self, llama.llama_model_free, weights)
        options = llama.llama_context_default_params()
        options.op_offload = False
        options.n_ctx = options.n_batch = length
        options.n_threads = options.n_threads_batch = torch.get_num_threads()
        self._context = llama.llama_init_from_model(weights, options)
        if not self._context:
            raise NotMeasured(f"it could not make a context of {length} tokens")
        weakref.finalize(self, llama.llama_free, self._context)
        self._logits = ctypes.c_float * model.config.vocab_size

    def read(self, tokens: list[int], start: int = 0) -> Tensor:
        """Replaces the tokens from `start` on, and gives the logits after the last."""
        llama, context = self._llama, self._context
        llama.llama_memory_seq_rm(llama.llama_get_memory(context), 0, start, -1)
        array = (llama.llama_token * len(tokens))(*tokens)
        if status := llama.llama_decode(context, llama.llama_batch_get_one(array, len(tokens))):
            raise NotMeasured(f"llama_decode gave {status}")
        logits = ctypes.cast(llama.llama_get_logits_ith(context, -1), ctypes.POINTER(self._logits))
        return torch.frombuffer(logits.contents, dtype=torch.float32)
