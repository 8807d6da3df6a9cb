"""The `consensus` block of config.json."""

from pydantic import Field, NonNegativeFloat

from voirdire.data.validation import StrictModel

MAX_DRAFTS = 500
DEFAULT_EMBEDDING_MODEL = "all-MiniLM-L6-v2"


class ConsensusSettings(StrictModel):
    num_samples: int = Field(6, ge=1, le=MAX_DRAFTS)
    """The number of drafts for each question."""
    sample_temperature: NonNegativeFloat = 0.8
    """The temperature of the drafts."""
    synthesizer_temperature: NonNegativeFloat = 0.1
    """The temperature of the synthesis."""
    distance_threshold: float = Field(0.3, ge=0, le=2)
    """Clusters merge while their mean cosine distance is strictly below this."""
    disclosure_below: float = Field(0.6, ge=0, le=1)
    """The share of the samples that the largest position needs, or the answer says so."""
    embed_model: str = DEFAULT_EMBEDDING_MODEL
    """A Hub repository or folder with an ONNX model, or `ollama:NAME` or `openai:NAME`."""
    contradictions: bool = True
    """Whether to keep drafts that contradict each other apart."""
    contradiction_model: str = "MoritzLaurer/DeBERTa-v3-base-mnli-fever-anli"
    """A Hub repository or folder with a DeBERTa-v3 entailment model."""
