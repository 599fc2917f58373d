"""The stage that builds a rater's separate Python environment."""

import re
import subprocess
import sysconfig
import venv
from importlib.metadata import distributions
from pathlib import Path

from saco.core.errors import SacoError
from saco.core.files import write_text

SHARED_DISTRIBUTIONS = re.compile(r"torch|torchvision|triton|(nvidia|cuda)[-_].*")


def _link_shared_distributions(site_packages: Path) -> None:
    """Symlink PyTorch and its GPU libraries from the current environment. This saves 5 GB and keeps a working build."""
    targets = {
        file.parts[0]: distribution.locate_file(file.parts[0])
        for distribution in distributions()
        if SHARED_DISTRIBUTIONS.fullmatch(distribution.name)
        for file in distribution.files or ()
    }
    for name in targets.keys() - {"..", "__pycache__"}:
        (site_packages / name).symlink_to(str(targets[name]))


def create_environment(pins: Path, out: Path) -> None:
    """Install the requirements file `pins` in a new virtual environment, which is the directory of the marker `out`."""
    directory = out.parent.absolute()
    venv.create(directory, clear=True, symlinks=True, with_pip=True)
    _link_shared_distributions(Path(sysconfig.get_path("purelib", "venv", {"base": str(directory)})))
    if subprocess.run([directory / "bin" / "python", "-m", "pip", "install", "--no-deps", "-r", pins]).returncode:
        raise SacoError(f"pip could not install {pins}. Its error message is in the log.")
    write_text(out, pins.read_text())
