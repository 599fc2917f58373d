"""Resolves model names to directories, and finds the files in a model's directory."""

from pathlib import Path

from saco.core.errors import SacoError
from saco.core.files import PathLike
from saco.engine.specs import RELEASED_MODELS, ModelSpec

_MINI_PACKAGE = Path(__file__).parents[1] / "mini"
BUNDLED_MODELS = {"mini": _MINI_PACKAGE / "weights", "wide": _MINI_PACKAGE / "wide" / "weights"}
SPEC_FILE = "model.json"
TEXT_ENCODER_DIRECTORY = "text_encoder"

_VAE_2B = "infinity_vae_d32reg.pth"
_VAE_2B_ALTERNATIVE_NAME = "infinity_vae_d32_reg.pth"  # the same file, as the official scripts name it
_VAE_WITHOUT_REG = "infinity_vae_d32.pth"  # the same shapes, but different weights


def find_model_directory(source: PathLike) -> Path | None:
    """Return the directory of a model name or path, or None if it names a released model on the hub."""
    name = source.lower() if isinstance(source, str) else ""
    if name in RELEASED_MODELS:
        return None
    directory = BUNDLED_MODELS.get(name, Path(source).expanduser())
    if not directory.is_dir():
        known_names = ", ".join([*BUNDLED_MODELS, *RELEASED_MODELS])
        raise SacoError(f"The model {source} is neither a directory nor one of {known_names}.")
    return directory


def identify_released_model(directory: Path) -> str:
    """Return the name of the released model whose transformer file is in `directory`."""
    names = [name for name, spec in RELEASED_MODELS.items() if (directory / spec.transformer_file).exists()]
    if len(names) != 1:
        file_names = ", ".join(spec.transformer_file for spec in RELEASED_MODELS.values())
        raise SacoError(
            f"{directory} must contain {SPEC_FILE} or exactly one of {file_names}, and has {len(names)} of them."
        )
    return names[0]


def read_model_spec(directory: Path) -> ModelSpec:
    if (directory / SPEC_FILE).exists():
        return ModelSpec.read(directory / SPEC_FILE)
    return RELEASED_MODELS[identify_released_model(directory)]


def find_vae(directory: Path, file_name: str) -> Path:
    """Return the path of the VAE `file_name`, which may not exist. The VAE of Infinity-2B has two names."""
    if file_name != _VAE_2B or (directory / file_name).exists():
        return directory / file_name
    if (directory / _VAE_2B_ALTERNATIVE_NAME).exists():
        return directory / _VAE_2B_ALTERNATIVE_NAME
    if (directory / _VAE_WITHOUT_REG).exists():
        raise SacoError(f"{directory / _VAE_WITHOUT_REG} is the wrong VAE: Infinity-2B was trained with {file_name}.")
    return directory / file_name


def find_text_encoder(directory: Path, default: str) -> str:
    """Return the path of the text encoder in a model's `directory`, or `default` if it has none."""
    encoder_directory = directory / TEXT_ENCODER_DIRECTORY
    return str(encoder_directory) if encoder_directory.is_dir() else default


def list_local_files(source: PathLike, text_encoder: str | None = None) -> list[Path]:
    """Return the files and directories outside the hub cache that loading the model `source` reads."""
    paths = []
    directory = find_model_directory(source)
    if directory is not None:
        spec = read_model_spec(directory)
        if (directory / SPEC_FILE).exists():
            paths.append(directory / SPEC_FILE)
        paths += [directory / spec.transformer_file, find_vae(directory, spec.vae_file)]
        text_encoder = text_encoder or find_text_encoder(directory, spec.text_encoder)
    for path in paths:
        if not path.exists():
            raise SacoError(f"The weight file {path} is missing.")
    if text_encoder and Path(text_encoder).is_dir():
        paths.append(Path(text_encoder))
    return paths
