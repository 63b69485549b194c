"""Image encoders and object detectors from Hugging Face, by name or directory."""

import inspect
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torchvision.ops import nms

from ...errors import UserError
from ...hardware import get_default_device, select_working_dtype
from .encoder_specs import ROLES, EncoderSpec, locate_verified_model, uses_format1_preprocessing
from .model_files import create_load_error
from .preprocessing import Preprocessor, create_probe_image

# DETR's default is 800, but region features are pooled from a 14x14 map, so more precise boxes have no benefit.
DETECTOR_INPUT_SIZE = 320
NMS_IOU_THRESHOLD = 0.7
MIN_BOX_SIZE = 0.01
MAX_CLASS_TOKENS = 2  # a class token and a distillation token
# Raised by a network with a fixed input size for any other size.
INPUT_SIZE_ERRORS = (AssertionError, RuntimeError, ValueError)


class PretrainedNetwork:
    """A frozen model on the default device, in half precision if the hardware supports it."""

    input_size: int

    def __init__(self, spec: EncoderSpec, loader: Any, role: str) -> None:
        self.name, self.role = spec[ROLES[role].name], role
        self.is_format1 = uses_format1_preprocessing(spec)
        self.device = get_default_device()
        self.dtype = select_working_dtype("auto", self.device)
        # Suppress the warning for each unused weight of a text tower or classifier.
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        location = locate_verified_model(spec, role)
        with self.report_failure():
            self.processor = transformers.AutoImageProcessor.from_pretrained(location, trust_remote_code=False)
            config = transformers.AutoConfig.from_pretrained(location, trust_remote_code=False)
            model, loading_info = loader.from_pretrained(
                location,
                config=getattr(config, "vision_config", config),
                use_safetensors=True,
                trust_remote_code=False,
                output_loading_info=True,
            )
            self.model = model.eval().to(self.device, self.dtype, memory_format=torch.channels_last)
            self.preprocess = Preprocessor(self.processor, self.device, self.is_format1)
        self.resample = self.preprocess.resample
        self.format1_defects: set[str] = set()
        with suppress(Exception):  # format 1 does not require the processor to run
            if self.is_format1 and not self.preprocess.is_equivalent_to_processor():
                self.format1_defects.add(f"images were not normalized as the processor of {self.name} requires")
        self.parameter_names = inspect.signature(model.forward).parameters.keys()
        # A classifier's checkpoint has no pooler; any other missing key would be randomly initialized.
        self.pooler_is_trained = not any(key.startswith("pooler.") for key in loading_info["missing_keys"])
        if any(not key.startswith("pooler.") for key in loading_info["missing_keys"]):
            raise UserError(f"{self.name} does not contain all the weights of a {type(model).__name__}")

    def __call__(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    @contextmanager
    def report_failure(self) -> Iterator[None]:
        """Convert an exception to a UserError that includes the model name. Each architecture raises its own types."""
        try:
            yield
        except Exception as error:
            raise create_load_error(self.role, self.name, error) from error

    def forward(self, pixels: Tensor, **options: Tensor) -> Any:
        inputs = {
            name: value.to(self.dtype) if value.is_floating_point() else value
            for name, value in self.preprocess(pixels).items()
            if name == "pixel_values" or name in self.parameter_names
        }
        return self.model(**inputs, **options)

    @torch.no_grad()
    def run_probe(self, input_size: int) -> Tensor:
        """Return the first output for a probe image of `input_size` pixels. Raise ValueError if it is random."""
        pixels, random_state = create_probe_image(input_size), torch.get_rng_state()
        output = self(pixels)[0]
        may_be_random = self.device.type != "cpu" or not torch.equal(random_state, torch.get_rng_state())
        if may_be_random and not torch.allclose(self(pixels)[0], output, rtol=0.02, atol=0.02, equal_nan=True):
            raise ValueError("its output is random: two passes over one image differ")
        return output


class PretrainedBackbone(PretrainedNetwork):
    """A vision transformer (SigLIP, DINOv2, ViT, CLIP, Swin) or a convolutional network (ResNet)."""

    def __init__(self, spec: EncoderSpec) -> None:
        super().__init__(spec, transformers.AutoModel, "encoder")
        with self.report_failure():
            self.input_size = (self._get_format1_size if self.is_format1 else self._select_input_size)(spec["grid"])

    def _get_format1_size(self, grid: int) -> int:
        config = self.model.config
        if config.model_type.startswith("dinov2"):
            return max(224, grid * int(config.patch_size))
        return config.image_size if hasattr(config, "num_attention_heads") else max(224, grid * 32)

    def _select_input_size(self, grid: int) -> int:
        """Return the processor's input size, increased if `grid` requires that and the network accepts other sizes."""
        if getattr(self.model.config, "is_encoder_decoder", False):
            raise ValueError("it is an encoder-decoder model, whose output is not a feature map")
        configured_size = getattr(self.model.config, "image_size", None)
        input_size = self.preprocess.get_native_size() or self.model.config.image_size
        try:
            cell_count = self.run_probe(input_size).shape[1]
        except INPUT_SIZE_ERRORS:  # the processor may have been saved with a default size
            if not isinstance(configured_size, int) or configured_size == input_size:
                raise
            input_size, cell_count = configured_size, self.run_probe(configured_size).shape[1]
        if cell_count < grid:
            larger_size = grid * math.ceil(input_size / cell_count)
            with suppress(*INPUT_SIZE_ERRORS):  # a fixed input size; Encoder then rejects `grid`
                if self.run_probe(larger_size).shape[1] >= grid:
                    return larger_size
        return input_size

    def __call__(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        output = self.forward(pixels, **self._disable_masking(pixels))
        hidden = output.last_hidden_state
        if not isinstance(hidden, Tensor) or hidden.ndim not in (3, 4) or len(hidden) != len(pixels):
            raise UserError(f"the output of {self.name} is not one feature map for each image")
        maps = self._move_channels_last(hidden) if hidden.ndim == 4 else self._arrange_patches(hidden)
        pooled = output.get("pooler_output") if self.pooler_is_trained else None
        if pooled is None or pooled[0].numel() != maps.shape[3]:  # a corpus has one feature_dim for both
            return maps, maps.float().mean((1, 2))
        return maps, pooled.flatten(1)

    def _disable_masking(self, pixels: Tensor) -> dict[str, Tensor]:
        """Return the arguments with which ViT-MAE keeps every patch, in order. It sorts patches by `noise`."""
        config = self.model.config
        if self.is_format1 or config.model_type != "vit_mae":
            return {}
        config.mask_ratio = 0.0
        patch_count = (pixels.shape[1] // config.patch_size) ** 2
        return {"noise": torch.arange(patch_count, dtype=torch.float32, device=self.device).expand(len(pixels), -1)}

    def _get_timm_attribute(self, name: str) -> Any:
        return getattr(getattr(self.model, "timm_model", None), name, None)

    def _move_channels_last(self, hidden: Tensor) -> Tensor:
        """Map [B, D, H, W] or [B, H, W, D], with H = W, to [B, H, W, D]."""
        _, first, second, third = hidden.shape
        is_channels_last = first == second and (second != third or self._get_timm_attribute("output_fmt") == "NHWC")
        if is_channels_last and self.is_format1:
            self.format1_defects.add(f"the channels of {self.name} were read as rows")
        return hidden if is_channels_last and not self.is_format1 else hidden.permute(0, 2, 3, 1)

    def _arrange_patches(self, hidden: Tensor) -> Tensor:
        """Map tokens [B, N, D] to [B, H, W, D]. Class and register tokens precede the patches."""
        token_count = hidden.shape[1]
        register_count = getattr(self.model.config, "num_register_tokens", 0)
        prefix_count = 0 if self.is_format1 else self._get_timm_attribute("num_prefix_tokens") or register_count
        cell_count = math.isqrt(max(0, token_count - prefix_count))
        if not self.is_format1 and (cell_count < 2 or token_count - cell_count**2 > prefix_count + MAX_CLASS_TOKENS):
            raise ValueError(f"its {token_count} output tokens are not a square grid of patches")
        return hidden[:, -(cell_count**2) :].unflatten(1, (cell_count, cell_count))


class PretrainedDetector(PretrainedNetwork):
    def __init__(self, spec: EncoderSpec) -> None:
        super().__init__(spec, transformers.AutoModelForObjectDetection, "detector")
        self.max_box_count, self.input_size = spec["boxes"], DETECTOR_INPUT_SIZE
        if not self.is_format1:
            with self.report_failure():
                self.input_size = self.preprocess.get_fixed_size() or DETECTOR_INPUT_SIZE
                self.run_probe(self.input_size)

    def __call__(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        output = self.forward(pixels)
        output.logits, output.pred_boxes = output.logits.float().cpu(), output.pred_boxes.float().cpu()
        detections = self.processor.post_process_object_detection(output, threshold=0.0)
        selected = [select_distinct_boxes(item["boxes"], item["scores"])[: self.max_box_count] for item in detections]
        return pad_sequence(selected, batch_first=True), torch.tensor([len(boxes) for boxes in selected])


def select_distinct_boxes(boxes: Tensor, scores: Tensor) -> Tensor:
    """Apply class-agnostic NMS, and return boxes by descending score. Return the whole image if no box remains."""
    boxes = boxes.clamp(0, 1)
    is_large_enough = (boxes[:, 2:] - boxes[:, :2]).amin(1) >= MIN_BOX_SIZE
    if not is_large_enough.any():
        return torch.tensor([[0.0, 0.0, 1.0, 1.0]])
    return boxes[is_large_enough][nms(boxes[is_large_enough], scores[is_large_enough], NMS_IOU_THRESHOLD)]
