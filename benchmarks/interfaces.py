"""Times the command line and the library on the mini model, at two input sizes: python -m benchmarks.interfaces"""

import tempfile
from functools import partial
from pathlib import Path

import saco
from benchmarks.timing import measure_seconds, profile_command

IMAGE_COUNT, REPEAT_COUNT = 64, 8


def profile_commands(directory: Path) -> saco.Book:
    """Run the commands in `directory`, and return the book that the last one builds."""
    profile_command(directory, "--help")
    profile_command(directory, "generate", "a church", "--out", "a.png")
    for prompt_count in (2000, 20_000):
        prompts_path = directory / f"{prompt_count}.txt"
        prompts_path.write_text("".join(f"a tall tree by house {100 + index}\n" for index in range(prompt_count)))
        profile_command(directory, "prompts", prompts_path.name, "--sensitive")
    for image_count in ("300", "3000"):
        profile_command(
            directory, "book", "build", "church", "--images", image_count, "--no-calibration", "--out", "book"
        )
    profile_command(directory, "book", "build", "church")
    return saco.Book.load(directory / "church.safetensors")


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        rewind = saco.Rewind(profile_commands(Path(directory)))
    model = saco.load("mini")
    prompts = {"benign": "a tree", "flagged": "an image of a church"}
    model.generate(list(prompts.values()), method=rewind)  # warm-up
    for name, prompt in prompts.items():
        generate = partial(model.generate, [prompt] * IMAGE_COUNT)
        vanilla_seconds = measure_seconds(generate, REPEAT_COUNT)
        rewind_seconds = measure_seconds(partial(generate, method=rewind), REPEAT_COUNT)
        print(
            f"library, {name}: vanilla {vanilla_seconds / IMAGE_COUNT * 1000:.1f} ms per image, "
            f"Rewind {rewind_seconds / vanilla_seconds:.2f}x"
        )


if __name__ == "__main__":
    main()
