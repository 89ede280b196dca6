"""The licence that a frozen model's own card states."""

from huggingface_hub import ModelCard

from scadapter.configs.locations import STANDIN, is_url, local_path
from scadapter.models.loading import hub

UNKNOWN = "not stated in its files"


def licence_of(location: str) -> str:
    if location.startswith(STANDIN):
        return "see scadapter's stand-ins"
    if is_url(location):
        return UNKNOWN
    card = (local_path(location) or hub.locate_card(location)) / "README.md"
    try:
        data = ModelCard.load(card, ignore_metadata_errors=True).data if card.is_file() else None
    except Exception:  # Anyone's Markdown and YAML.
        return UNKNOWN
    return str((data and (data.get("license_name") or data.get("license"))) or UNKNOWN)
