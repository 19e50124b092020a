"""LoRA (Hu et al., 2021) and FFA-LoRA (Sun et al., 2024) on Hugging Face models, through peft.

A mean of the sites' two factors is not the mean of their products, and noise in both multiplies.
FFA-LoRA keeps the first factor fixed, which ends both faults and halves the vector.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dp.sgd.preflight import same_outputs
from veilfed.agreement.files import write_atomically
from veilfed.agreement.pinned_files import pretrained_folder
from veilfed.data.tasks import task_for
from veilfed.errors import VeilfedError
from veilfed.models.weights import write_tensors
from veilfed.plan.plan import Plan
from veilfed.plan.user_code import describe_failure

# peft knows the attention layers of most architectures, and not of these.
TARGETS = {"distilbert": ["q_lin", "v_lin"]}


def build_lora(plan: Plan) -> nn.Module:
    lora, task = plan.model.lora, task_for(plan.task)
    assert lora is not None
    if not isinstance(task.input_shape, dict) or "input_ids" not in task.input_shape:
        raise VeilfedError(
            "model.lora needs the base model's own tokens. Under [task.columns], give the text "
            f'column as {{ text = true, tokenizer = "{lora.base}" }}.'
        )
    try:
        import peft
        import transformers
    except ImportError:
        raise VeilfedError("model.lora needs peft: pip install 'veilfed[lora]'.") from None
    folder = pretrained_folder(plan.model, plan.folder)
    continues = plan.task.kind == "next-token"
    kind, options = (
        (transformers.AutoModelForCausalLM, {})
        if continues
        else (
            transformers.AutoModelForSequenceClassification,
            {"num_labels": task.outputs, "ignore_mismatched_sizes": True},
        )
    )
    try:
        with quiet(transformers.logging):
            base, loading = kind.from_pretrained(
                folder,
                **options,
                use_safetensors=True,
                # In older releases, only this one does not look at the whole batch's mask.
                attn_implementation="eager",
                trust_remote_code=False,
                output_loading_info=True,
            )
        if base.config.pad_token_id is None:  # decoders find a text's last token by it
            ends = base.config.eos_token_id
            base.config.pad_token_id = ends[0] if isinstance(ends, list | tuple) else ends
        # Whatever the base file lacks starts at random, so it must be saved with the adapters.
        new = {name.rpartition(".")[0] for name in loading["missing_keys"]}
        if continues:
            _check_causal(base, new)
        config = peft.LoraConfig(
            task_type="CAUSAL_LM" if continues else "SEQ_CLS",
            # GPT-2 stores its weights transposed.
            fan_in_fan_out=any(type(layer).__name__ == "Conv1D" for layer in base.modules()),
            r=lora.rank,
            lora_alpha=lora.alpha,
            target_modules=list(lora.targets) or TARGETS.get(base.config.model_type),
            layers_to_transform=_last_blocks(base, lora.last_layers),
            modules_to_save=sorted(new),
        )
        model = peft.get_peft_model(base, config)
    except Exception as error:  # transformers and peft raise many kinds for a bad model or target
        raise VeilfedError(
            f"model.lora: cannot adapt {lora.base}: {describe_failure(error)}."
        ) from error
    config.base_model_name_or_path = lora.base
    for name, parameter in model.named_parameters():
        if lora.freeze_a and (".lora_A." in name or ".lora_embedding_A." in name):
            parameter.requires_grad_(False)
    return model


def _check_causal(base: Any, new: set[str]) -> None:
    """A model that sees the token that it predicts would show a fine perplexity, and be useless."""
    base.config.use_cache = False
    with torch.no_grad():
        first, second = base.eval()(input_ids=torch.tensor([[1, 2, 3], [1, 4, 5]])).logits[:, 0]
    if new or not same_outputs(first, second):
        raise ValueError("next-token needs a model that was trained to continue a text, as GPT is")


def adapter_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The adapters and the head, under peft's names."""
    import peft

    return peft.get_peft_model_state_dict(model, save_embedding_layers=False)


def load_adapter(model: nn.Module, tensors: Mapping[str, Tensor], path: Path) -> None:
    import peft

    def shapes(state: Mapping[str, Tensor]) -> dict[str, Any]:
        return {name: value.shape for name, value in state.items()}

    if shapes(tensors) != shapes(adapter_tensors(model)):
        raise VeilfedError(
            f"{path} does not hold adapters of this plan's [model.lora]. Use the base, rank, "
            "targets and classes that they were trained with."
        )
    peft.set_peft_model_state_dict(model, dict(tensors))


def save_adapter(model: Any, folder: Path) -> None:
    """A folder for `peft.PeftModel.from_pretrained`."""
    config = {**model.peft_config["default"].to_dict(), "inference_mode": True}
    try:
        folder.mkdir(exist_ok=True)
    except OSError as error:
        raise VeilfedError(f"Cannot make the folder {folder}: {error.strerror}.") from None
    write_atomically(folder / "adapter_config.json", json.dumps(config, indent=2, default=sorted))
    write_tensors(folder / "adapter_model.safetensors", adapter_tensors(model))


def _last_blocks(base: Any, count: int | None) -> list[int] | None:
    return None if count is None else list(range(base.config.num_hidden_layers))[-count:]


@contextmanager
def quiet(logging: Any) -> Iterator[None]:
    """transformers warns that the new head is untrained, which is the point."""
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()
