"""Finds a model's folder, and downloads it from Hugging Face if it is a name there.

Files are asked for by name, as transformers asks for them, since a mirror may not list them.
"""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from genai_ops.checkpoints.files import COMPANIONS, CONFIG, file_names, listed_in_the_index
from genai_ops.runtime.files import BadFileError

OPTIONS = ("revision", "token", "cache_dir", "force_download", "local_files_only", "subfolder")
"""Those of `from_pretrained` that say where a model's files are."""
_PATH_STARTS = ("/", ".", "~")
_BESIDE_THE_CONFIG = ("generation_config.json", "hf_quant_config.json", "quantize_config.json")
# What tokenizers, processors and sentence-transformers read, for a hub that lists nothing.
_USUAL_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "tekken.json", "normalizer.json"),
    *("tokenizer.model", "spiece.model", "spm.model", "sentencepiece.bpe.model", "tiktoken.model"),
    *("source.spm", "target.spm", "chat_template.jinja", "chat_template.json"),
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
    *("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"),
    *("1_Pooling/config.json", "2_Dense/config.json", "2_Dense/model.safetensors"),
    *("README.md", "LICENSE", "LICENSE.txt", "NOTICE"),
)


class UnreachableError(BadFileError):
    """The model is not in the cache, and the hub does not answer or is switched off."""


def folder_of(
    path_or_name: str | os.PathLike[str],
    wants: Callable[[str], bool] | None = None,
    *,
    variant: str | None = None,
    subfolder: str = "",
    **options: Any,
) -> Path:
    """From a hub it takes the config and the weights, and each other file that `wants` accepts."""
    if (path := Path(os.path.expanduser(path_or_name))).is_dir():
        return path / (subfolder or "")
    if path.suffix.lower() == ".gguf":
        raise BadFileError(f"{path}: GGUF is not supported; name a folder of safetensors")
    if path.exists() or not isinstance(path_or_name, str) or path_or_name.startswith(_PATH_STARTS):
        raise BadFileError(f"{path}: it is not a folder")
    repository = _Repository(path_or_name, subfolder=subfolder or None, **options)
    repository.get_the_model(*file_names(variant))
    if wants:
        names, is_exact = repository.list_files()
        for name in sorted(filter(wants, set(names) - repository.asked)):
            repository.get(name, required=is_exact)
    return repository.folder


def folder_with_companions(path_or_name: str | os.PathLike[str]) -> Path:
    """As `folder_of`, with the model's tokenizer and processor."""
    patterns = ("*.json", *COMPANIONS)
    return folder_of(path_or_name, lambda name: any(map(PurePosixPath(name).match, patterns)))


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def _status(error: BaseException) -> int | None:
    """The hub's answer. huggingface_hub wraps most in an error that blames the connection."""
    responses = (getattr(each, "response", None) for each in _causes(error))
    return next((each.status_code for each in responses if each is not None), None)


def _reason(error: BaseException) -> str:
    from huggingface_hub.errors import LocalEntryNotFoundError

    causes = (each for each in _causes(error) if type(each) is not LocalEntryNotFoundError)
    real = next(causes, error)
    return " ".join(str(real).split())[:400] or type(real).__name__


class _Repository:
    def __init__(self, name: str, local_files_only: bool = False, **options: Any) -> None:
        from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url
        from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

        self.name, self.options, self.asked = name, options, set[str]()
        self.silence = "local_files_only is set" * local_files_only
        """`silence` is why the hub cannot be reached. Then only the cache is read."""
        try:  # One request, where each download would retry for a long time.
            where = {key: options.get(key) for key in ("revision", "subfolder")}
            url = hf_hub_url(name, CONFIG, **where)
            if not local_files_only:
                get_hf_file_metadata(url, token=options.get("token"))
        except errors.HFValidationError as error:
            raise self._not_a_model(error) from None
        except (errors.OfflineModeIsEnabled, httpx.ConnectError, httpx.ConnectTimeout) as error:
            self.silence = _reason(error)
        except (OSError, httpx.HTTPError):
            pass  # The download meets it too, unless the cache has the file.
        self.folder = self._download(CONFIG).parent

    def _not_a_model(self, error: BaseException) -> BadFileError:
        return BadFileError(
            f"{self.name}: it is neither a folder nor a model on the hub: {_reason(error)}"
        )

    def _download(self, file: str) -> Path:
        from huggingface_hub import errors, hf_hub_download
        from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

        self.asked.add(file)
        try:
            return Path(
                hf_hub_download(
                    self.name, file, local_files_only=bool(self.silence), **self.options
                )
            )
        except (OSError, httpx.HTTPError) as error:
            if self.silence:
                raise UnreachableError(
                    f"no network: the {file} of {self.name} is not in the cache, "
                    f"and the hub cannot be reached: {self.silence}"
                ) from error
            is_gated = isinstance(error, errors.GatedRepoError)
            if file == CONFIG and _status(error) in (401, 404) and not is_gated:
                raise self._not_a_model(error) from error
            raise BadFileError(
                f"{self.name}: its {file} cannot be downloaded: {_reason(error)}"
            ) from error

    def get(self, file: str, required: bool) -> bool:
        try:
            path = self._download(file)
        except BadFileError as error:
            # Some mirrors answer 403 for a file that they do not have.
            if required or not (self.silence or _status(error) in (403, 404)):
                raise
            return False
        if path != self.folder / file:
            raise BadFileError(f"{self.name}: it changed on the hub meanwhile; try again")
        return True

    def get_the_model(self, whole: str, index: str) -> None:
        for file in _BESIDE_THE_CONFIG:
            self.get(file, required=False)
        is_sharded = self.get(index, required=False)
        try:
            is_whole = self.get(whole, required=not is_sharded)
        except BadFileError as error:
            if _status(error) != 404:
                raise
            raise BadFileError(
                f"{self.name}: it has neither {whole} nor {index}; pickled weights are never read"
            ) from error
        shards = set(listed_in_the_index(self.folder / index).values()) if is_sharded else set()
        if whole in shards or not is_whole:
            for shard in sorted(shards):
                self.get(shard, required=True)

    def list_files(self) -> tuple[list[str], bool]:
        """Their names, and whether the hub is sure to have each."""
        from huggingface_hub import list_repo_files, model_info
        from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

        reason = self.silence
        if not reason:
            try:
                return list_repo_files(self.name), True
            except (OSError, ValueError, httpx.HTTPError) as error:
                reason = _reason(error)
            with suppress(OSError, ValueError, httpx.HTTPError):
                if siblings := model_info(self.name).siblings:
                    return [each.rfilename for each in siblings], False
        warnings.warn(
            f"the hub does not list the files of {self.name}, so one with an unusual name may be "
            f"missed: {reason}",
            stacklevel=1,
        )
        return list(_USUAL_FILES), False
