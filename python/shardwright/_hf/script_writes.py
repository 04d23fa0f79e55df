"""The functions of Hugging Face's libraries through which a script writes files."""

from torch import nn

from shardwright import _C

_SAVE_PRETRAINED = (
    "transformers.modeling_utils:PreTrainedModel",
    "transformers.configuration_utils:PreTrainedConfig",
    "transformers.generation.configuration_utils:GenerationConfig",
    "transformers.tokenization_utils_base:PreTrainedTokenizerBase",
    "transformers.processing_utils:ProcessorMixin",
    "transformers.image_processing_base:ImageProcessingMixin",
    "transformers.feature_extraction_utils:FeatureExtractionMixin",
    "peft:PeftModel",
    "peft:PeftConfig",
)
_DATASET_EXPORTS = ("save_to_disk", "to_json", "to_csv", "to_parquet")

# By "module:name", the position of the argument that names what it writes.
SAVING_FUNCTIONS = {
    **{f"{owner}.save_pretrained": 1 for owner in _SAVE_PRETRAINED},
    **{f"datasets:Dataset.{name}": 1 for name in _DATASET_EXPORTS},
    "datasets:DatasetDict.save_to_disk": 1,
}


def is_collective_save(saved: object) -> bool:
    """Returns whether it is a split model, which all ranks save together."""
    return isinstance(saved, nn.Module) and any(map(_C.is_distributed, saved.parameters()))
