"""The most that one request may ask for."""

SAMPLES = 4096  # `n`
ANSWERS = 16384  # prompts times `n`
TOP_LOGPROBS = 1024
LISTED_IDS = 4096  # in each of `stop_token_ids`, `token_ids_logprob` and `logit_bias`
STOP_STRINGS = 256
STOP_LENGTH = 1024
RID_LENGTH = 256
