"""Text to unit vector, defined once. `tokens` and `packing` import without torch."""

import os

# huggingface_hub reads this when it is first imported.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
