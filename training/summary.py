"""What `train` and `launch` print when a run finishes."""

from ..formats import MODEL_FORMAT, read_tensor_header
from ..monitor.terminal import log_message
from ..storage.run import Run


def print_run_summary(run: Run) -> None:
    """Print the best weights' captions of a few validation images, each beside a reference."""
    if not run.get_model_path("best").exists():
        return
    metadata = read_tensor_header(run.get_model_path("best"), MODEL_FORMAT)
    if samples := metadata.get("samples"):
        log_message(f"Validation captions of the best weights (step {metadata['step']:,}, {metadata['stage']}):")
        for sample in samples:
            log_message(f"  {sample['image_id']}")
            log_message(f"    model:     {sample['caption']}")
            log_message(f"    reference: {sample['reference']}")
    if metadata["stage"] != "rl" and run.stages[-1].name == "rl":
        log_message(
            "RL did not improve on these weights in validation. `--checkpoint last` selects the weights after RL."
        )
