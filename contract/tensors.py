"""The tensors of a served model. Each has one row a text."""

DEFAULT_MODEL = "embed"

TEXT = "text"  # input, BYTES [1]: UTF-8
PROMPT = "prompt"  # optional input, BYTES [1]: the name of one of the model's prompts

EMBEDDING = "embedding"  # FP32 [D]: unit length
TOKENS = "tokens"  # INT32 [1]: tokens read, special ones included
TRUNCATED = "truncated"  # BOOL [1]
SPACE = "space"  # BYTES [1]: fingerprint of the vector space

# Triton's priority levels. A request that names none is interactive.
PRIORITIES = {"interactive": 1, "bulk": 2}

# Between the steps of an ensemble, with one row a window.
TOKEN_IDS = "token_ids"  # INT32 [-1], ragged
LENGTHS = "lengths"  # INT32 [1]
SKIPS = "skips"  # INT32 [1]: leading tokens that are not pooled
VECTORS = "vectors"  # FP32 [D]
WINDOWS = "windows"  # INT32 [1], one row a text: how many windows it has

MAX_TEXT_BYTES = 16 * 2**20
